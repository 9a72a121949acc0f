"""How greedy search and sampling choose: each row takes one token, and never changes parent."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...configs.sampling import Sampling
from ..endings import constrained, ending, unfinished
from ..hypotheses import DEAD_END, EMPTY, NAN
from ..plan import Plan
from ..processors.builtin import processor_of
from ..processors.protocol import Context, Scores
from ..state import Choice, Finished, Move, Prediction, SearchState
from ..top_k import best_tokens, row_max
from . import entropy
from .draw import draw


def _keys(context: Context, count: int) -> Array:
    """A key for each sample and step, from nothing but its input's own."""

    def one(data: Array, *numbers: Array) -> Array:
        key = jax.random.wrap_key_data(data, impl="threefry2x32")
        for number in numbers:
            key = jax.random.fold_in(key, number)
        return key

    settings = context.settings
    assert settings.key is not None and settings.key_index is not None
    return jax.vmap(one)(settings.key, settings.key_index, jnp.arange(len(context.step)) % count, context.step)


def _tokens(
    plan: Plan, scores: Scores, context: Context
) -> tuple[Int[Array, " rows"], Float[Array, " rows"], Int[Array, " rows"] | None]:
    """Each row's token, its best score and, for the entropy sampler, its branch."""
    if not isinstance(plan.search, Sampling):
        best, _, token = best_tokens(scores, jnp.zeros((len(scores), 1)), 1)
        return token[:, 0], best[:, 0], None
    filters, branch, best = context.settings.filters, None, row_max(scores)
    assert filters is not None
    if (thresholds := context.settings.thresholds) is not None:
        branch = entropy.branch_of(thresholds, scores, context)
        filters = entropy.filters_of(branch, filters, thresholds, context)
    token = draw(scores, best, filters, _keys(context, plan.num_beams), context.live)
    if branch is not None and thresholds is not None:
        token = jnp.where(branch == entropy.CLARIFY, thresholds.clarify_token_id, token)
    return token, best[:, 0], branch


def choose(plan: Plan, state: SearchState, prediction: Prediction, context: Context) -> Choice:
    shape, processor = state.sums.shape, processor_of(plan)
    scores, processor_state = processor.update(prediction.scores, state.processor_state, context)
    scores = constrained(plan, state, scores)
    token, best, branch = jax.tree.map(lambda array: array.reshape(shape), _tokens(plan, scores, context))
    parent = jnp.broadcast_to(jnp.arange(shape[1])[None], shape)
    move, stopped = Move(token, parent, prediction.log_prob(parent, token)), False
    if processor.stops is not None:
        stopped = processor.stops(token.reshape(-1, 1), processor_state, context).reshape(shape)
    sums = state.sums + move.log_prob
    finished = Finished(
        sums, jnp.broadcast_to(state.step[:, None] + 1, shape), ending(plan, state, token, stopped, state.nodes), move
    )

    broken = prediction.faulty | jnp.isnan(best)
    failed = broken | (best == -jnp.inf) | (sums == -jnp.inf)
    finished = finished.where(~failed, unfinished(plan, state, jnp.where(broken, NAN, DEAD_END)))
    live = state.live & (finished.reason == EMPTY)
    finished = finished.where(state.live & ~live, state.finished)
    return Choice(jnp.where(live, sums, -jnp.inf), move, finished, ~live.any(axis=1), processor_state, branch)
