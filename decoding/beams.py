"""How beam search chooses: its candidates, its scores and when a row stops."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from . import cache as caches
from .builtin_processors import processor_of
from .endings import ending, penalized, unfinished
from .hypotheses import DEAD_END, EMPTY, NAN
from .plan import Plan
from .processors import IDENTITY, Context
from .state import Choice, Finished, Move, Prediction, SearchState, pick
from .top_k import best_tokens, top_k


def _collect(
    plan: Plan, state: SearchState, sums: Float[Array, "batch beams"], moves: Move, reason: Int[Array, "batch beams"]
) -> Finished:
    """The best finished sequences, with this step's among them."""
    length, finishing = state.step + 1, (reason != EMPTY) & (sums > -jnp.inf)
    new = Finished(
        score=jnp.where(finishing, penalized(plan, state, sums, length), -jnp.inf),
        length=jnp.where(finishing, length[:, None], 0),
        reason=jnp.where(finishing, reason, EMPTY),
        last=moves,
    )
    both = jax.tree.map(lambda old, new: jnp.concatenate([old, new.astype(old.dtype)], axis=1), state.finished, new)
    return pick(both, top_k(both.score, plan.num_beams)[1])


def _settled(
    plan: Plan, state: SearchState, sums: Float[Array, "batch beams"], finished: Finished
) -> Bool[Array, " batch"]:
    """Whether a row's finished sequences are final after this step, as `early_stopping` judges it."""
    worst, length = finished.score[:, -1], state.step + 1
    early_stopping = getattr(plan.search, "early_stopping")  # noqa: B009 (the plan's type is any search)
    if early_stopping is True:
        return worst > -jnp.inf
    if early_stopping == "never":
        length = jnp.where(state.settings.length_penalty > 0, state.limit, length)
    return (worst > -jnp.inf) & (penalized(plan, state, sums[:, :1], length)[:, 0] <= worst)


def choose(plan: Plan, state: SearchState, prediction: Prediction, context: Context) -> Choice:
    (batch, num_beams), processor = state.sums.shape, processor_of(plan)
    scores, log_total = prediction.scores, prediction.log_total
    # Without processors, normalising a whole row would cost a pass over it for nothing.
    ranked, offsets = scores, state.sums - log_total.reshape(batch, num_beams)
    if processor is not IDENTITY:
        ranked, offsets = scores - log_total, state.sums
    ranked, processor_state = processor.update(ranked, state.processor_state, context)

    def best(ranked: Array, count: int) -> tuple[Array, Move]:
        sums, parent, token = best_tokens(ranked, offsets, count)
        return sums, Move(token, parent, prediction.log_prob(parent, token))

    # Even if each beam's EOS ids all come first, enough are left to go on with.
    count = min(1 + state.settings.eos_token_ids.shape[1], scores.shape[1]) * num_beams
    if processor.stops is None:
        sums, moves = best(ranked, count)
        (top_sums, top), stopped = jax.tree.map(lambda array: array[:, :num_beams], (sums, moves)), False
    else:
        # Any number of tokens may complete a stop, so the beams that go on are sought among the others.
        every = jnp.arange(scores.shape[1])[None]
        stops = processor.stops(every, processor_state, context)
        sums, moves = best(jnp.where(stops, -jnp.inf, ranked), count)
        top_sums, top = best(ranked, num_beams)
        stopped = stops[top.parent + num_beams * jnp.arange(batch)[:, None], top.token]
    finished = _collect(plan, state, top_sums, top, ending(plan, state, top.token, stopped))
    live_sums, order = top_k(jnp.where(ending(plan, state, moves.token) == EMPTY, sums, -jnp.inf), num_beams)
    # Unused slots shadow the best beam: they then hold no cache of their own, and feed no banned token.
    move = pick(moves, jnp.where((live_sums > -jnp.inf) & ~state.done[:, None], order, order[:, :1]))

    broken = (prediction.faulty & state.live).any(axis=1) | jnp.isnan(sums).any(axis=1)
    exhausted = ~(live_sums[:, 0] > -jnp.inf)
    done = broken | exhausted | _settled(plan, state, live_sums, finished)
    failed = broken | (exhausted & (finished.reason[:, 0] == EMPTY))
    finished = unfinished(plan, state, jnp.where(broken, NAN, DEAD_END)[:, None]).where(failed[:, None], finished)
    return Choice(live_sums, move, finished, done, caches.follow(processor_state, move.parent))
