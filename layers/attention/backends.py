"""Chooses how to attend over each set of keys, and joins the sets under one softmax."""

import functools
import math
from collections.abc import Sequence

import jax

from ...configs.layers import Backend
from ..kernels import platform
from ..kernels.choice import kernel_or_reference
from .blockwise import attend_blockwise
from .dense import Keys, Partial, Pattern, Queries, attend_densely
from .indexed import attend_by_index
from .sparse import attend_in_kernel, suits_kernel

# Measured on the CPU by benchmarks/attention.py.
TILE_SHAPE = (256, 256)
DENSE_LOGITS = 512 * 512
# Choosing the next tile waits for the host there, which only a large one makes up for. The logits are all the heads'.
_ACCELERATOR_TILE_SHAPE = (1024, 1024)
_ACCELERATOR_DENSE_LOGITS = 2**27


def _tile_shape() -> tuple[int, int]:
    return _ACCELERATOR_TILE_SHAPE if platform.current().far_from_host else TILE_SHAPE


def _tiles_pay_off(queries: Queries, keys: Keys, pattern: Pattern) -> bool:
    """Whether there are enough logits for blockwise attention, which gains sooner when the mask hides some tiles."""
    if platform.current().far_from_host:
        return math.prod(queries.vectors.shape[:-1]) * keys.length > _ACCELERATOR_DENSE_LOGITS
    most_dense = DENSE_LOGITS if pattern.mask.lookahead is None else math.prod(TILE_SHAPE)
    return queries.length * keys.length > most_dense


def _attend_plainly(queries: Queries, keys: Keys, pattern: Pattern, searching: bool) -> Partial:
    """Attention by whichever form in plain JAX suits its sizes."""
    if keys.ancestors is not None:
        return attend_by_index(queries, keys, pattern)
    if not (searching or pattern.observing) and _tiles_pay_off(queries, keys, pattern):
        return attend_blockwise(queries, keys, pattern, _tile_shape())
    return attend_densely(queries, keys, pattern)


_IN_SEARCH = functools.partial(_attend_plainly, searching=True)
_OUTSIDE_SEARCH = functools.partial(_attend_plainly, searching=False)


def has_kernel(backend: Backend) -> bool:
    """Whether a search's steps attend in a kernel, which skips empty cells."""
    return backend == "pallas" or (backend != "dense" and platform.current().attends_in_kernel)


def _attend_in_pallas(queries: Queries, keys: Keys, pattern: Pattern, searching: bool) -> Partial:
    from ..kernels.gpu import cached, flash  # Pallas takes a while to import.

    if not searching:
        return attend_blockwise(queries, keys, pattern, _tile_shape(), flash.flash_forward)
    flash.check(queries, keys, pattern)
    if platform.current().interprets_kernels:
        return cached.attend_in_kernel(queries, keys, pattern)
    return kernel_or_reference(cached.attend_in_kernel, _IN_SEARCH, queries, keys, pattern, target="cuda")


def _attend_part(queries: Queries, keys: Keys, pattern: Pattern, backend: Backend, searching: bool) -> Partial:
    if len(keys.values) != len(queries.vectors):
        # Each of an input's rows has keys of its own.
        apart = _attend_part(queries.regroup(len(keys.values)), keys, pattern, backend, searching)
        return apart.regroup(len(queries.vectors))
    if backend == "dense":
        return (attend_densely if keys.ancestors is None else attend_by_index)(queries, keys, pattern)
    if backend == "pallas" and not pattern.observing:
        return _attend_in_pallas(queries, keys, pattern, searching)
    if backend == "blockwise" and not (searching or pattern.observing):
        return attend_blockwise(queries, keys, pattern, _tile_shape())
    reference = _IN_SEARCH if searching else _OUTSIDE_SEARCH
    if platform.current().attends_in_kernel and suits_kernel(queries, keys, pattern):
        return kernel_or_reference(attend_in_kernel, reference, queries, keys, pattern)
    return reference(queries, keys, pattern)


@functools.partial(jax.jit, static_argnames=("backend", "searching"))
def attend(
    queries: Queries, parts: Sequence[Keys], pattern: Pattern, backend: Backend = "auto", searching: bool = False
) -> Partial:
    """Attention over all the parts as if they were one set of keys.

    When `searching`, the queries are one step of each beam.
    """
    partials = [_attend_part(queries, keys, pattern, backend, searching) for keys in parts if keys.length]
    if not partials:
        return Partial.nothing(queries.vectors.shape)
    return functools.reduce(Partial.merge, partials)
