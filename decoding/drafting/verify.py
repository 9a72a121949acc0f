"""Speculative decoding: checks a drafter's guesses in one pass of the model."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .. import cache as caches
from ..processors.protocol import Context
from ..scores import TokensToScores
from ..state import SearchState


@runtime_checkable
class Drafter(Protocol):
    def propose(self, context: Context) -> Int[Array, "rows count"]:
        """A guess at each row's next tokens."""
        ...


class _Progress(NamedTuple):
    """How many of the pass's scores are used up, and which inputs have so far chosen the guessed tokens."""

    turn: Any
    going: Any
    search: Any


def _where(chosen: Bool[Array, " batch"], new: Array, old: Array) -> Array:
    if not new.ndim:
        raise ValueError("with prompt lookup, rows advance unevenly, so a processor's state cannot hold a scalar")
    return jnp.where(jnp.repeat(chosen, len(new) // len(chosen)).reshape(-1, *[1] * (new.ndim - 1)), new, old)


def step(
    drafter: Drafter,
    tokens_to_scores: Any,
    state: SearchState,
    step_once: Callable[[TokensToScores, SearchState], SearchState],
) -> SearchState:
    """Takes ordinary steps on the scores of one pass, for as long as they choose the drafted tokens.

    So processors, stop rules and random keys act as they would without it, and give the same tokens.
    """
    guesses = drafter.propose(state.context())
    count = guesses.shape[1]
    fed = jnp.concat([state.last.token.reshape(-1, 1), guesses], axis=1)
    lengths = jnp.where(state.done, 0, jnp.minimum(count + 1, state.limit - state.step))
    cache, logits = tokens_to_scores.decoder.extend_step(state.cache, fed, lengths=state.by_row(lengths))

    def take(progress: _Progress) -> _Progress:
        after = step_once(lambda *_: (logits[:, progress.turn], None), progress.search)
        guessed = guesses[:, jnp.minimum(progress.turn, count - 1)].reshape(state.sums.shape)
        right = ((after.last.token == guessed) | ~after.live).all(axis=1)
        after = jax.tree.map(lambda new, old: _where(progress.going, new, old), after, progress.search)
        return _Progress(progress.turn + 1, progress.going & ~after.done & right & (progress.turn < count), after)

    start = _Progress(jnp.int32(0), ~state.done, state.replace(cache=None))
    after = jax.lax.while_loop(lambda progress: progress.going.any(), take, start).search
    unused = lengths - (after.step - state.step)
    return after.replace(cache=caches.rewind(cache, state.by_row(unused)))
