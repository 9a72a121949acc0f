"""From a search's state to its results."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from .hypotheses import REASONS, Hypotheses, Labels
from .plan import Plan
from .state import Finished, Move, SearchState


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


def _ancestors(parents: Int[Array, "batch steps beams"], ended: Finished) -> Int[Array, "batch count steps"]:
    """The beam that made each of a sequence's moves before its last. Jumps double, so their number is fixed."""
    batch, steps, _ = parents.shape
    inputs = jnp.arange(batch)[:, None, None]
    times = jnp.arange(steps, dtype=jnp.int32)
    distance = jnp.maximum(ended.length[:, :, None] - 2 - times[None, None], 0)

    def jump(bit: Int[Array, ""] | int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """`earlier` holds each move's ancestor 2**bit steps back. The lower bits of the distance are behind us."""
        beam, earlier = carry
        reached = times[None, None] + (distance >> bit << bit)
        beam = jnp.where(distance >> bit & 1, earlier[inputs, reached, beam], beam)
        return beam, earlier[inputs, jnp.maximum(times - (1 << bit), 0)[None, :, None], earlier]

    start = jnp.broadcast_to(ended.last.parent[:, :, None], distance.shape)
    return jax.lax.fori_loop(0, max(steps - 2, 0).bit_length(), jump, (start, parents))[0]


def _paths(trace: Move, ended: Finished) -> Move:
    """Each sequence's moves [batch, count, steps]."""
    batch, steps, _ = trace.parent.shape
    times = jnp.arange(steps)[None, None]
    index = (jnp.arange(batch)[:, None, None], times, _ancestors(trace.parent, ended))
    is_last = times >= ended.length[:, :, None] - 1
    return jax.tree.map(lambda last, moves: jnp.where(is_last, last[:, :, None], moves[index]), ended.last, trace)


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
