"""`init` and `step`: the search that every driver runs."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ..layers.kernels import platform
from . import cache as caches
from . import metrics
from .constraints import enforce
from .drafting import verify
from .drafting.lookup import PromptLookup
from .endings import unfinished
from .hypotheses import CONTEXT, EMPTY
from .plan import Plan
from .prefixes import last_tokens
from .processors.builtin import stages_of
from .processors.protocol import Context, Scores
from .processors.stages import States
from .scores import DecoderScores, TokensToScores
from .settings import Settings
from .state import Choice, Finished, Move, Prediction, SearchState, pick
from .step import Step
from .top_k import log_total

_STEPS_BETWEEN_CHECKS = 4


def init(
    plan: Plan,
    cache: Any,
    prefix: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
    settings: Settings,
    limit: Int[Array, " batch"],
) -> SearchState:
    """The state before the first step. `cache` holds each prefix up to, not including, its last token."""
    strategy = plan.strategy
    batch, width = prefix.shape
    prefix = jnp.where(jnp.arange(width)[None] < lengths[:, None], prefix, 0)
    zeros = jnp.zeros((batch, strategy.num_rows), jnp.int32)
    unused = jnp.full(zeros.shape, -jnp.inf, jnp.float32)
    blank = Move(zeros, zeros, zeros.astype(jnp.float32))
    state = SearchState(
        cache=caches.fork(cache, batch, strategy.num_rows, plan.steps, apart=not strategy.reorders),
        processor_state=None,
        strategy_state=None,
        settings=settings,
        prefix_length=lengths,
        limit=limit,
        step=zeros[:, 0],
        done=jnp.zeros(batch, bool),
        history=jnp.repeat(jnp.pad(prefix, ((0, 0), (0, plan.steps)))[:, None], strategy.num_rows, axis=1),
        sums=unused.at[:, :: strategy.group_size].set(0),
        last=blank.replace(token=zeros + last_tokens(prefix, lengths)[:, None]),
        trace=jax.tree.map(lambda array: jnp.repeat(array[:, None], plan.steps, axis=1), blank),
        finished=Finished(unused, zeros, zeros + EMPTY, blank),
    )
    state = enforce.start(plan, state)
    context = state.context()
    no_room = limit < 1
    return state.replace(
        processor_state=stages_of(plan).init(context),
        strategy_state=strategy.init(context),
        done=no_room,
        finished=unfinished(plan, state, CONTEXT).where(no_room[:, None], state.finished),
    )


def _predict(plan: Plan, tokens_to_scores: TokensToScores, state: SearchState) -> tuple[Prediction, Any, Context]:
    """The model's step: its scores, its new cache, and the context in which processors see them."""
    fed = state.last.token
    if isinstance(tokens_to_scores, DecoderScores):
        tokens_to_scores = functools.partial(tokens_to_scores, live=state.live.reshape(-1))
    scores, cache, *extras = tokens_to_scores(fed.reshape(-1, 1), state.cache)
    scores = jnp.asarray(scores, jnp.float32)
    if scores.ndim != 2 or len(scores) != fed.size:
        raise ValueError(f"tokens_to_scores must return scores [{fed.size}, vocab], got {list(scores.shape)}")
    total = log_total(scores, plan.normalize)
    context = state.context(*extras)
    if plan.measures:
        attention = metrics.shown(context.extras, "attention_logits")
        context = context.replace(metrics=metrics.measure(scores - log_total(scores), attention))
    faulty = jnp.isnan(total).reshape(fed.shape) | (fed < 0) | (fed >= scores.shape[1])
    return Prediction(scores, total, faulty), cache, context


def _processed(plan: Plan, state: SearchState, prediction: Prediction, context: Context) -> tuple[Step, States]:
    """The step after the processors and the constraint, and the processors' new states."""
    strategy = plan.strategy
    stages = stages_of(plan)
    step = Step(
        plan=plan,
        search=state,
        prediction=prediction,
        context=context,
        scores=prediction.scores,
        offset=prediction.log_total,
    )
    if stages.is_empty and plan.constraints is None:
        return step, state.processor_state

    def holding(scores: Scores, tempered: bool = False) -> Step:
        offset = log_total(scores, plan.normalize) if strategy.processes_logits else step.offset
        return dataclasses.replace(step, scores=scores, offset=offset, tempered=tempered)

    # Where nothing reads the scores' values, leaving the total in the offset saves a pass over them.
    if not strategy.processes_logits and not stages.is_empty:
        step = dataclasses.replace(step, scores=step.scores - step.offset, offset=jnp.zeros_like(step.offset))
    scores, states = stages.before_temperature(step.scores, state.processor_state, context)
    step = holding(enforce.allowed(plan, state, scores))
    if stages.late:
        temperature = jnp.broadcast_to(strategy.temperature(step), len(scores))[:, None]
        scores, states = stages.after_temperature(step.scores / temperature, states, context)
        step = holding(jnp.where(step.scores == -jnp.inf, -jnp.inf, scores), tempered=True)
    return dataclasses.replace(step, stops=stages.stops(states, context)), states


def _observed(plan: Plan, context: Context, choice: Choice) -> dict[str, Any]:
    """What each row leaves of this step, beside its move, under the names of `Hypotheses`."""
    by_row = {"metrics": context.metrics if plan.search.output_metrics else None}
    if plan.search.output_attentions:
        own, cross = metrics.attention_weights(context.extras, context.tokens.shape[1])
        by_row |= {"attentions": own, "cross_attentions": cross}
    return jax.tree.map(lambda array: array.reshape(*choice.sums.shape, *array.shape[1:]), by_row) | choice.observed


def _shadowing(choice: Choice) -> Move:
    """The moves, with unused rows copying the best one, so that they hold no cache and feed no banned token."""
    own = jnp.arange(choice.sums.shape[1])[None]
    return pick(choice.move, jnp.where(choice.sums > -jnp.inf, own, choice.sums.argmax(axis=1)[:, None]))


def step(plan: Plan, tokens_to_scores: TokensToScores, state: SearchState) -> SearchState:
    """The state after at least one more token for each row that is not done."""
    if plan.search.prompt_lookup_num_tokens:
        drafter = PromptLookup.of(plan.search)
        return verify.step(drafter, tokens_to_scores, state, functools.partial(_step_once, plan))
    return _step_once(plan, tokens_to_scores, state)


def stride_of(plan: Plan) -> int:
    """How many steps a compiled search takes between two checks of whether it is done."""
    # Checking drafts waits for the host anyway.
    is_worthwhile = platform.current().far_from_host and not plan.search.prompt_lookup_num_tokens
    return _STEPS_BETWEEN_CHECKS if is_worthwhile else 1


def _step_once(plan: Plan, tokens_to_scores: TokensToScores, state: SearchState) -> SearchState:
    """One token for each row. The first step also makes the arrays for what is observed."""
    prediction, cache, context = _predict(plan, tokens_to_scores, state)
    processed, processor_state = _processed(plan, state, prediction, context)
    choice = plan.strategy.choose(processed, state.strategy_state)
    if not isinstance(choice, Choice):
        raise TypeError(f"choose must return what step.take(...) gives, got {type(choice).__name__}")
    move = choice.move
    history = state.history
    if plan.strategy.reorders:
        move = _shadowing(choice)
        cache = caches.follow(cache, move.parent)
        processor_state = caches.follow(processor_state, move.parent)
        history = pick(history, move.parent)
    rows = jnp.arange(len(state.step))
    # A finished row writes past the end, which is dropped.
    at = jnp.where(state.done, history.shape[2], state.step)

    def record(trace: Any, new: Any) -> Any:
        if trace is None:
            trace = jax.tree.map(lambda new: jnp.zeros((len(new), plan.steps, *new.shape[1:]), new.dtype), new)
        return jax.tree.map(lambda trace, new: trace.at[rows, at].set(new, mode="drop"), trace, new)

    return state.replace(
        cache=cache,
        processor_state=processor_state,
        strategy_state=choice.state,
        step=state.step + ~state.done,
        done=state.done | choice.done,
        history=history.at[rows, :, state.prefix_length + at].set(move.token, mode="drop"),
        sums=choice.sums,
        last=move,
        trace=record(state.trace, move.replace(token=jnp.where(choice.sums > -jnp.inf, move.token, -1))),
        nodes=enforce.nodes_after(plan, state, move),
        observed=record(state.observed, _observed(plan, context, choice)) if plan.observes else None,
        finished=state.finished.where(state.done[:, None], choice.finished),
    )


def with_room_to_observe(plan: Plan, tokens_to_scores: TokensToScores, state: SearchState) -> SearchState:
    """The state with its arrays for what is observed, which a compiled loop needs before its first step."""
    if not plan.observes:
        return state
    # Only the model can tell their shapes.
    shapes = jax.eval_shape(lambda state: step(plan, tokens_to_scores, state).observed, state)
    return state.replace(observed=jax.tree.map(jnp.zeros_like, shapes))
