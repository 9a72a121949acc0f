"""Hands attention to the CPU kernel, with its mask and bias written out by their own definitions."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .dense import Keys, Partial, Pattern, Queries, seen

# The mask and the bias grow with the queries times the keys. Longer inputs go tile by tile, or are fed in chunks.
# Whisper's window has 1,500.
_MOST_QUERIES = 1536


def suits_kernel(queries: Queries, keys: Keys, pattern: Pattern) -> bool:
    """Whether `attend_in_kernel` can take these."""
    in_float32 = queries.vectors.dtype == keys.keys.dtype == keys.values.dtype == jnp.float32
    return in_float32 and not pattern.drops and 0 < queries.length <= _MOST_QUERIES


def visible_cells(queries: Queries, keys: Keys, pattern: Pattern) -> Bool[Array, "batch target source"]:
    """Which cells each query reads, whichever form the keys' ancestry has."""
    visible = seen(queries, keys, pattern.mask)[:, 0]
    if keys.ancestors is None:
        return visible
    # Each step has a run of cells, one for each beam.
    batch, num_beams, steps = keys.ancestors.shape
    is_ancestor = keys.ancestors[..., None] == jnp.arange(keys.length).reshape(1, 1, steps, num_beams)
    return (visible[..., None] & is_ancestor).reshape(batch, num_beams, -1)


def attend_in_kernel(queries: Queries, keys: Keys, pattern: Pattern) -> Partial:
    """The result of `attend_densely` or `attend_by_index`, at a cost that follows the cells that are seen."""
    from ..kernels.cpu.attention import attend

    results = attend(
        queries.vectors.transpose(0, 3, 1, 2, 4),
        keys.keys,
        keys.values,
        visible_cells(queries, keys, pattern),
        None if pattern.bias is None else pattern.bias.lookup(queries.tokens, keys.tokens),
        shown=keys.tokens.position.shape[1] if pattern.observing else 0,
    )
    shift, total, weighted, logits = (result.transpose(0, 2, 3, 1, 4) for result in results)
    return Partial(shift=shift, total=total, weighted=weighted, logits=logits if pattern.observing else None)
