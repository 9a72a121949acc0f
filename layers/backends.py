"""Chooses how to attend over each set of keys, and joins the sets under one softmax."""

import functools
from collections.abc import Sequence

import jax
from jaxtyping import Array, Float

from ..configs.layers import Backend
from .blockwise import attend_blockwise
from .softmax import Keys, Partial, Pattern, Queries, attend_densely

# Measured on the CPU by benchmarks/attention.py.
TILE_SHAPE = (256, 256)
DENSE_LOGITS = 512 * 512
# Generated keys fill their cache from the front, so walking it in small tiles skips the unused rest.
GENERATED_TILE = 64


def _attend_part(queries: Queries, keys: Keys, pattern: Pattern, backend: Backend) -> Partial:
    target, source = queries.vectors.shape[3], keys.keys.shape[2]
    if keys.lineage is not None:
        tile_shape, small = (target, GENERATED_TILE), source <= GENERATED_TILE
    else:
        tile_shape, small = TILE_SHAPE, target * source <= DENSE_LOGITS
    if backend == "pallas" and keys.lineage is None and target >= 64:
        from .flash import flash_forward  # Pallas takes a while to import.

        return attend_blockwise(queries, keys, pattern, tile_shape, flash_forward)
    if backend == "dense" or (small and backend != "blockwise"):
        return attend_densely(queries, keys, pattern)
    return attend_blockwise(queries, keys, pattern, tile_shape)


@functools.partial(jax.jit, static_argnames="backend")
def attend(
    queries: Queries, parts: Sequence[Keys], pattern: Pattern, backend: Backend = "auto"
) -> Float[Array, "batch kv_heads group target head_dim"]:
    """Attention over all the parts as if they were one set of keys. A query that sees nothing gets zeros."""
    partials = [_attend_part(queries, keys, pattern, backend) for keys in parts if keys.keys.shape[2]]
    if not partials:
        return jax.numpy.zeros(queries.vectors.shape)
    return functools.reduce(Partial.merge, partials).output()
