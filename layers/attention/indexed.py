"""A step's attention for wide beams: each reads its own ancestors by index, so the cost is linear in their number."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ..tokens import Tokens
from .dense import Keys, Partial, Pattern, Queries, attend_densely

_STEPS_AT_ONCE = 8


def _keys_of_each_beam(keys: Keys, cells: Int[Array, "batch beams steps"], tokens: Tokens) -> Keys:
    """The keys in each beam's cells, as a row of its own. `tokens` has an entry for each input and step."""
    batch, num_beams, steps = cells.shape
    _, kv_heads, _, head_dim = keys.values.shape
    inputs = jnp.arange(batch).reshape(-1, 1, 1, 1)
    heads = jnp.arange(kv_heads).reshape(1, 1, -1, 1)
    index = (inputs, heads, cells[:, :, None])
    shape = (batch * num_beams, kv_heads, steps, head_dim)
    return Keys(
        keys=keys.keys[index].reshape(shape),
        values=keys.values[index].reshape(shape),
        tokens=jax.tree.map(lambda array: jnp.repeat(array, num_beams, axis=0), tokens),
    )


def attend_by_index(queries: Queries, keys: Keys, pattern: Pattern) -> Partial:
    """Attention where `keys.tokens` has an entry for each step, and `keys.ancestors` each beam's cell at that step."""
    assert keys.ancestors is not None
    batch, num_beams, steps = keys.ancestors.shape
    size = min(steps, _STEPS_AT_ONCE)
    spare = -steps % size
    apart = queries.regroup(batch * num_beams)
    ancestors = jnp.pad(keys.ancestors, ((0, 0), (0, 0), (0, spare)))
    tokens = jax.tree.map(lambda array: jnp.pad(array, ((0, 0), (0, spare))), keys.tokens)

    def absorb(turn: Int[Array, ""] | int, running: Partial) -> Partial:
        def this_turn(array: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(array, turn * size, size, -1)

        own = _keys_of_each_beam(keys, this_turn(ancestors), jax.tree.map(this_turn, tokens))
        new = attend_densely(apart, own, pattern)
        merged = running.merge(new.replace(logits=None))
        if running.logits is None or new.logits is None:
            return merged
        return merged.replace(logits=jax.lax.dynamic_update_slice_in_dim(running.logits, new.logits, turn * size, -1))

    start = Partial.nothing(apart.vectors.shape)
    if pattern.observing:
        start = start.replace(logits=jnp.full((*apart.vectors.shape[:-1], steps + spare), -jnp.inf, jnp.float32))
    whole = jax.lax.fori_loop(0, (steps + spare) // size, absorb, start)
    if whole.logits is not None:
        whole = whole.replace(logits=whole.logits[..., :steps])
    return whole.regroup(batch)
