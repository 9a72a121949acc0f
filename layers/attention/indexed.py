"""A step's attention for wide beams: each reads its own ancestors by index, so the cost is linear in their number."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ..tokens import regroup
from .dense import Keys, Partial, Pattern, Queries, attend_densely

_STEPS_AT_ONCE = 8


def attend_by_index(queries: Queries, keys: Keys, pattern: Pattern) -> Partial:
    """`keys.tokens` has an entry for each step, and `keys.ancestors` each beam's slot at that step."""
    assert keys.ancestors is not None
    (batch, num_beams, steps), (_, kv_heads, _, head_dim) = keys.ancestors.shape, keys.keys.shape
    rows, size = batch * num_beams, min(steps, _STEPS_AT_ONCE)
    apart = Queries(regroup(queries.vectors, rows, axis=3), queries.tokens.regroup(rows))
    ancestors = jnp.pad(keys.ancestors, ((0, 0), (0, 0), (0, -steps % size)))
    tokens = jax.tree.map(lambda array: jnp.pad(array, ((0, 0), (0, -steps % size))), keys.tokens)

    def absorb(turn: Int[Array, ""], running: Partial) -> Partial:
        slots, at = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, turn * size, size, -1), (ancestors, tokens))
        index = (jnp.arange(batch).reshape(-1, 1, 1, 1), jnp.arange(kv_heads).reshape(1, 1, -1, 1), slots[:, :, None])
        own = [array[index].reshape(rows, kv_heads, size, head_dim) for array in (keys.keys, keys.values)]
        new = attend_densely(
            apart, Keys(own[0], own[1], jax.tree.map(lambda a: jnp.repeat(a, num_beams, axis=0), at)), pattern
        )
        merged = running.merge(new.replace(logits=None))
        if running.logits is None or new.logits is None:
            return merged
        return merged.replace(logits=jax.lax.dynamic_update_slice_in_dim(running.logits, new.logits, turn * size, -1))

    start = Partial.nothing(apart.vectors.shape)
    if pattern.keep_logits:
        start = start.replace(logits=jnp.full((*apart.vectors.shape[:-1], ancestors.shape[2]), -jnp.inf, jnp.float32))
    filled = (tokens.segment != 0).sum(axis=1).max() if jax.default_backend() == "cpu" else steps
    whole = jax.lax.fori_loop(0, -(-filled // size), absorb, start)
    whole = whole.replace(logits=None if whole.logits is None else whole.logits[..., :steps])
    return jax.tree.map(lambda array: regroup(array, batch, axis=3), whole)
