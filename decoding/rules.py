"""What makes one search differ from another: its candidates, its scores and when a row stops."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..configs.search import BeamSearch
from .builtin_processors import processor_of
from .plan import Plan
from .processors import IDENTITY, Scores
from .state import Move, SearchState
from .top_k import best_tokens


def candidates(
    plan: Plan,
    state: SearchState,
    scores: Scores,
    log_total: Float[Array, "rows 1"],
    process: Callable[[Scores], Scores],
) -> tuple[Float[Array, "batch count"], Move]:
    """The best continuations, in order, and the running sum of each."""
    (batch, num_beams), beams = state.sums.shape, isinstance(plan.search, BeamSearch)
    if not beams:
        ranked, offsets = process(scores), jnp.zeros_like(state.sums)
    elif processor_of(plan) is IDENTITY:
        # Normalising a whole row would cost a pass over it.
        ranked, offsets = scores, state.sums - log_total.reshape(batch, num_beams)
    else:
        ranked, offsets = process(scores - log_total), state.sums
    # Even if each beam's EOS ids all come first, enough are left to go on with.
    count = min(1 + state.settings.eos_token_ids.shape[1], scores.shape[1]) * num_beams if beams else 1
    best, parent, token = best_tokens(ranked, offsets, count)
    rows = parent + num_beams * jnp.arange(batch)[:, None]
    move = Move(token, parent, scores[rows, token] - log_total[rows, 0])
    return best if beams else jnp.where(jnp.isfinite(best), state.sums + move.log_prob, best), move


def score(
    plan: Plan, state: SearchState, sums: Float[Array, "batch count"], length: Int[Array, " batch"]
) -> Float[Array, "batch count"]:
    """The sums under the length penalty, whose exponent is 0 for greedy search."""
    base = (5 + length) / 6 if getattr(plan.search, "length_penalty_form", None) == "gnmt" else jnp.maximum(length, 1)
    return sums / (base.astype(jnp.float32) ** state.settings.length_penalty)[:, None]


def settled(plan: Plan, state: SearchState) -> Bool[Array, " batch"]:
    """Whether a row's finished sequences are final, as `early_stopping` judges it."""
    worst = state.finished.score[:, -1]
    early_stopping = getattr(plan.search, "early_stopping", True)
    if early_stopping is True:
        return worst > -jnp.inf
    length = state.step
    if early_stopping == "never":
        length = jnp.where(state.settings.length_penalty > 0, state.limit, length)
    return (worst > -jnp.inf) & (score(plan, state, state.sums[:, :1], length)[:, 0] <= worst)
