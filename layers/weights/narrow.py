"""Keeps a float32 matrix in 16 bits where that loses nothing. Decoding then reads half as much, and sums as before."""

import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from ..kernels import platform
from ..kernels.choice import kernels_run
from .matrix import Matrix, Narrow

_SAMPLES = 256
# The 16-bit copy of each float32 array that is still alive, by its id. None if it has no exact one.
_copies: dict[int, Array | None] = {}


def narrowing_pays() -> bool:
    """Whether products read a 16-bit matrix as it is. Plain JAX would widen all of it at every step."""
    return platform.current().narrows_weights and kernels_run()


@functools.partial(jax.jit, static_argnums=1)
def _rounded(wide: Float[Array, "*shape"], dtype: DTypeLike) -> tuple[Float[Array, "*shape"], Bool[Array, ""]]:
    """The array in a narrower type, and whether every bit survived."""
    # Without the barrier, XLA may skip a conversion that is undone at once.
    narrow = jax.lax.optimization_barrier(wide.astype(dtype))
    return narrow, (wide.view(jnp.uint32) == narrow.astype(jnp.float32).view(jnp.uint32)).all()


def exact_copy(wide: Float[Array, "*shape"]) -> Float[Array, "*shape"] | None:
    """A float32 array's values in bfloat16 or float16, or None if neither holds them all."""
    # Trained weights fail on a few values, which saves a pass over the rest.
    sample = np.asarray(wide).reshape(-1)[:: max(1, wide.size // _SAMPLES)]
    for dtype in (jnp.bfloat16, jnp.float16):
        with np.errstate(over="ignore"):
            likely = np.array_equal(sample, sample.astype(dtype).astype(np.float32))
        if likely:
            narrow, is_exact = _rounded(wide, dtype)
            if is_exact:
                return narrow
    return None


def _remember(wide: Array, copy: Array | None) -> None:
    _copies[id(wide)] = copy
    weakref.finalize(wide, _copies.pop, id(wide), None)


def _is_matrix(node: Any) -> bool:
    return isinstance(node, Matrix)


def _copy_of(node: Any) -> Array | None:
    wide = node.get_value() if type(node) is Matrix else None
    if not isinstance(wide, jax.Array) or wide.dtype != jnp.float32 or hasattr(wide.sharding, "mesh"):
        return None
    if id(wide) not in _copies:
        _remember(wide, exact_copy(wide))
    return _copies[id(wide)]


def narrowed[Tree](tree: Tree) -> Tree:
    """A view in which each float32 matrix that has an exact 16-bit copy is that copy. Each array is examined once."""
    nodes, structure = jax.tree.flatten(tree, is_leaf=_is_matrix)
    copies = list(map(_copy_of, nodes))
    if all(copy is None for copy in copies):
        return tree
    pairs = zip(nodes, copies, strict=True)
    return structure.unflatten(node if copy is None else Matrix(Narrow(copy)) for node, copy in pairs)


def widen(model: nnx.Module) -> None:
    """Puts float32 arrays in the place of a model's exact 16-bit ones, which `narrowed` then finds again."""
    for _, node in nnx.iter_graph(model):
        if isinstance(node, Matrix) and isinstance(narrow := node.get_value(), Narrow):
            wide = narrow.values.astype(jnp.float32)
            _remember(wide, narrow.values)
            node.set_value(wide)
