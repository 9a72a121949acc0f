"""Which of a checkpoint's tensors make up each of a model's parameters."""

import dataclasses
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..layers.models.whole import WholeModel
from ..layers.weights.convolution import TAPS, Convolution
from ..layers.weights.matrix import Matrix
from .family import Family


@dataclasses.dataclass(frozen=True)
class Link:
    """One parameter of ours, and the tensors that are fused into it.

    Their rows come part by part, in the proportions `shares`. Ours come KV head by KV head.
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    kv_heads: int = 1
    shares: tuple[int, ...] = (1,)
    transposed: bool = False
    # BART's logit bias is [1, vocab], and zero when it is not stored.
    is_logit_bias: bool = False
    # Their weight is [outputs, inputs, taps].
    is_convolution: bool = False
    # Those of the names that are read as zeros, and not written.
    absent: frozenset[str] = frozenset()

    def _cuts(self, rows: int) -> list[int]:
        """The rows at which the second and later parts start."""
        return [rows * share // sum(self.shares) for share in np.cumsum(self.shares[:-1], dtype=int)]

    def split(self, ours: np.ndarray) -> list[np.ndarray]:
        """The stored tensors for our parameter, in the order of `names`."""
        if self.is_convolution:
            parts = [ours.reshape(len(ours), -1, TAPS)]
        elif len(self.shares) == 1:
            parts = [ours[None] if self.is_logit_bias else ours]
        else:
            row_shape = self.shape[1:]
            by_head = ours.reshape(self.kv_heads, -1, *row_shape)
            pieces = np.split(by_head, self._cuts(by_head.shape[1]), axis=1)
            parts = [piece.reshape(-1, *row_shape) for piece in pieces]
            if len(self.names) == 1:
                parts = [np.concatenate(parts)]
        return [part.T if self.transposed else part for part in parts]

    def fuse(self, theirs: list[np.ndarray]) -> np.ndarray:
        """Our parameter for the stored tensors: the inverse of `split`."""
        parts = [part.T if self.transposed else part for part in theirs]
        if len(self.shares) == 1:
            return parts[0].reshape(self.shape)
        if len(parts) == 1:
            parts = np.split(parts[0], self._cuts(self.shape[0]))
        by_head = [part.reshape(self.kv_heads, -1) for part in parts]
        return np.concatenate(by_head, axis=1).reshape(self.shape)

    def stored_shapes(self) -> list[tuple[int, ...]]:
        stand_in = np.broadcast_to(np.int8(0), self.shape)
        return [part.shape for part in self.split(stand_in)]


class Linked(NamedTuple):
    variable: nnx.Variable
    link: Link


def is_key(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_data(value: Any) -> Any:
    """An array, or its outline, as it is stored: a user's layer may hold random keys, which are stored as bits."""
    if not is_key(value):
        return value
    return jax.random.key_data(value) if isinstance(value, jax.Array) else jax.eval_shape(jax.random.key_data, value)


def outline(variable: nnx.Variable) -> Any:
    """The shape and dtype of what is stored for a variable."""
    if not isinstance(variable, Matrix):
        return as_data(variable.get_value())
    # An int8 matrix is its integers and then its scales, whose dtype it stands for.
    arrays = jax.tree.leaves(variable)
    return jax.ShapeDtypeStruct(arrays[0].shape, arrays[-1].dtype)


def _dotted(path: tuple[Any, ...] | list[Any]) -> str:
    return ".".join(str(key) for key in path)


def _module_at(model: WholeModel, path: tuple[Any, ...]) -> Any:
    module: Any = model
    for key in path:
        module = module[key] if isinstance(key, int) else getattr(module, key)
    return module


def _family_link(model: WholeModel, path: tuple[Any, ...], shape: tuple[int, ...], family: Family) -> Link:
    keys = ["{}" if isinstance(key, int) else key for key in path]
    *module, parameter = keys
    if _dotted(keys) in family.tensors:
        return Link((str(family.tensors[_dotted(keys)]),), shape, is_logit_bias=parameter == "logit_bias")
    if _dotted(module) not in family.tensors:
        raise ValueError(f"the model has {_dotted(path)}, for which a {family.model_type} checkpoint has no tensor")
    theirs = family.tensors[_dotted(module)]
    templates = (theirs,) if isinstance(theirs, str) else theirs
    layer = next((key for key in path if isinstance(key, int)), None)
    suffix = "bias" if parameter == "bias" else "weight"
    names = tuple(f"{template.format(layer)}.{suffix}" for template in templates)
    if isinstance(_module_at(model, path[:-1]), Convolution):
        return Link(names, shape, is_convolution=parameter == "weight")
    if module[-1] not in ("qkv", "key_value"):
        return Link(names, shape, shares=(1,) * len(names), transposed=family.transposed)
    attention = _module_at(model, path[:-2])
    shares = (attention.group, 1, 1) if module[-1] == "qkv" else (1, 1)
    absent = frozenset(name for name in names if re.fullmatch(family.absent, name))
    return Link(names, shape, kv_heads=attention.kv_heads, shares=shares, transposed=family.transposed, absent=absent)


def links_of(model: WholeModel, family: Family | None) -> list[Linked]:
    """Each of a model's variables, linked to a family's tensors or, without a family, to its own path."""
    linked = []
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        if not isinstance(variable, nnx.Variable):
            raise ValueError(f"{_dotted(path)} is a bare array; wrap it in nnx.Param or nnx.Variable")
        shape = outline(variable).shape
        link = Link((_dotted(path),), shape) if family is None else _family_link(model, path, shape, family)
        linked.append(Linked(variable, link))
    return linked
