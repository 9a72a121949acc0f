"""From a search's state to its results."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from .hypotheses import REASONS, Hypotheses, Labels
from .plan import Plan
from .state import Finished, Move, SearchState, pick


def finish(plan: Plan, state: SearchState) -> Hypotheses:
    """Each row's results, which for a row that is not done are those so far."""
    strategy = plan.strategy
    count = strategy.num_rows if plan.keeps_trace else strategy.num_results
    found = _hypotheses(state, jax.tree.map(lambda array: array[:, :count], strategy.results(state)))
    if (live := strategy.live_results(state)) is not None:
        found = found.replace(live=_hypotheses(state, live))
    if plan.keeps_trace:
        taken = jnp.arange(plan.steps)[None, :, None] < state.step[:, None, None]
        found = found.replace(trace=state.trace.replace(token=jnp.where(taken, state.trace.token, -1)))
    return found


def _paths(trace: Move, ended: Finished) -> Move:
    """Each sequence's moves [batch, count, steps], found by following its parents back through the trace."""
    longest = ended.length.max()

    def back(turn: Int[Array, ""], carry: tuple[Array, Move]) -> tuple[Array, Move]:
        beam, path = carry
        at = longest - 1 - turn
        earlier = pick(jax.tree.map(lambda moves: moves[:, at], trace), beam)
        move = jax.tree.map(functools.partial(jnp.where, at >= ended.length - 1), ended.last, earlier)
        return move.parent, jax.tree.map(lambda path, new: path.at[:, :, at].set(new), path, move)

    blank = jax.tree.map(lambda array: jnp.zeros((*array.shape, trace.token.shape[1]), array.dtype), ended.last)
    return jax.lax.fori_loop(0, longest, back, (ended.last.parent, blank))[1]


def _hypotheses(state: SearchState, ended: Finished) -> Hypotheses:
    path = _paths(state.trace, ended)
    inputs = jnp.arange(len(ended.length))[:, None, None]
    steps = jnp.arange(path.token.shape[2])[None, None]
    real = steps < ended.length[:, :, None]

    def along(observed: Array) -> Array:
        taken = observed[inputs, steps, path.parent]
        return jnp.where(real.reshape(*real.shape, *[1] * (taken.ndim - 3)), taken, 0)

    return Hypotheses(
        tokens=jnp.where(real, path.token, state.settings.pad_token_id[:, None, None]),
        lengths=ended.length,
        scores=ended.score,
        token_log_probs=jnp.where(real, path.log_prob, 0),
        finish_reason=Labels(ended.reason, REASONS),
        **jax.tree.map(along, state.observed or {}),
    )
