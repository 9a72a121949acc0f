"""Speculative decoding by prompt lookup: guess that the text goes on as it did before, and check in one pass."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ..plan import Plan
from ..processors.protocol import Context
from ..scores import TokensToScores
from ..state import SearchState

_LONGEST_MATCH = 4


def drafts(context: Context, count: int, longest: int) -> Int[Array, "rows count"]:
    """What followed the first of the longest earlier matches of each row's end."""
    tokens, recent = context.tokens, context.last_tokens(longest)
    index = jnp.arange(tokens.shape[1])[None]
    matching, size = index < context.length[:, None] - 1, 0
    for back in range(longest):
        matching &= (index >= back) & (jnp.roll(tokens, back, axis=1) == recent[:, -1 - back, None])
        size += matching.astype(jnp.int32)
    return jnp.take_along_axis(tokens, jnp.argmax(size, axis=1)[:, None] + 1 + jnp.arange(count)[None], 1, mode="clip")


def _where(chosen: Bool[Array, " batch"], new: Array, old: Array) -> Array:
    if not new.ndim:
        raise ValueError("with prompt lookup, rows advance unevenly, so a processor's state cannot hold a scalar")
    return jnp.where(jnp.repeat(chosen, len(new) // len(chosen)).reshape(-1, *[1] * (new.ndim - 1)), new, old)


def step(
    plan: Plan,
    tokens_to_scores: Any,
    state: SearchState,
    step_once: Callable[[TokensToScores, SearchState], SearchState],
) -> SearchState:
    """Takes ordinary steps on the scores of one pass, for as long as they choose the drafted tokens.

    So processors, stop rules and random keys act as they would without it, and give the same tokens.
    """
    count, num_rows = plan.search.prompt_lookup_num_tokens or 0, plan.num_beams
    guesses = drafts(state.context(), count, plan.search.max_matching_ngram_size or _LONGEST_MATCH)
    fed = jnp.concat([state.last.token.reshape(-1, 1), guesses], axis=1)
    lengths = jnp.where(state.done, 0, jnp.minimum(count + 1, state.limit - state.step))
    cache, logits = tokens_to_scores.decoder.extend_step(state.cache, fed, lengths=jnp.repeat(lengths, num_rows))

    def take(carry: tuple[Array, Array, SearchState]) -> tuple[Array, Array, SearchState]:
        turn, going, before = carry
        after = step_once(lambda *_: (logits[:, turn], None), before)
        right = (after.last.token == guesses[:, jnp.minimum(turn, count - 1)].reshape(-1, num_rows)) | ~after.live
        after = jax.tree.map(lambda new, old: _where(going, new, old), after, before)
        return turn + 1, going & ~after.done & right.all(axis=1) & (turn < count), after

    start = (jnp.int32(0), ~state.done, state.replace(cache=None))
    after = jax.lax.while_loop(lambda carry: carry[1].any(), take, start)[2]
    return after.replace(cache=cache.rewind(jnp.repeat(lengths - (after.step - state.step), num_rows)))
