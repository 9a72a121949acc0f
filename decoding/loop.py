"""`init`, `step` and `finish`: the search that every driver runs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from . import cache as caches
from . import metrics
from .beam import choose as beams
from .drafting import lookup
from .endings import nodes_after, unfinished
from .hypotheses import BRANCHES, CONTEXT, EMPTY, REASONS, Hypotheses, Labels
from .plan import Plan
from .processors.builtin import processor_of
from .processors.protocol import Context
from .sampling import choose as samples
from .scores import TokensToScores
from .settings import Settings
from .state import Choice, Finished, Move, Prediction, SearchState, pick
from .top_k import log_total


@jax.jit
def init(
    plan: Plan,
    cache: Any,
    prefix: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
    settings: Settings,
    limit: Int[Array, " batch"],
) -> SearchState:
    """`cache` holds each prefix up to, not including, its last token."""
    (batch, width), num_beams = prefix.shape, plan.num_beams
    prefix = jnp.where(jnp.arange(width)[None] < lengths[:, None], prefix, 0)
    # A row with no last token is fed an id that no vocabulary has, which ends it.
    token = jnp.where((lengths > 0) & (lengths <= width), prefix[jnp.arange(batch), lengths - 1], -1)
    zeros = jnp.zeros((batch, num_beams), jnp.int32)
    blank = Move(zeros, zeros, zeros.astype(jnp.float32))
    state = SearchState(
        cache=caches.fork(cache, batch, num_beams, plan.steps, apart=not plan.is_beam_search),
        processor_state=None,
        settings=settings,
        prefix_length=lengths,
        limit=limit,
        step=zeros[:, 0],
        done=jnp.zeros(batch, bool),
        history=jnp.repeat(jnp.pad(prefix, ((0, 0), (0, plan.steps)))[:, None], num_beams, axis=1),
        # All the beams start out equal, so only one of each group is live.
        sums=(blank.log_prob - jnp.inf).at[:, :: plan.group_size].set(0),
        last=blank.replace(token=zeros + token[:, None]),
        trace=jax.tree.map(lambda array: jnp.repeat(array[:, None], plan.steps, axis=1), blank),
        finished=Finished(blank.log_prob - jnp.inf, zeros, zeros + EMPTY, blank),
        nodes=None if settings.constraint_start is None else zeros + settings.constraint_start[:, None],
    )
    if plan.is_beam_search:
        tally = jnp.zeros((batch, num_beams // plan.group_size, 2), jnp.int32)
        state = state.replace(tally=tally, stranded=state.finished)
    state = state.replace(processor_state=processor_of(plan).init(state.context()))
    full = limit < 1
    return state.replace(done=full, finished=unfinished(plan, state, CONTEXT).where(full[:, None], state.finished))


def _predict(plan: Plan, tokens_to_scores: TokensToScores, state: SearchState) -> tuple[Prediction, Any, Context]:
    fed = state.last.token
    scores, cache, *extras = tokens_to_scores(fed.reshape(-1, 1), state.cache)
    scores = jnp.asarray(scores, jnp.float32)
    if scores.ndim != 2 or len(scores) != fed.size:
        raise ValueError(f"tokens_to_scores must return scores [{fed.size}, vocab], got {list(scores.shape)}")
    total, context = log_total(scores), state.context(*extras)
    if plan.measures:
        attention = metrics.shown(context.extras, "attention_logits")
        context = context.replace(metrics=metrics.measure(scores - total, attention))
    faulty = jnp.isnan(total).reshape(fed.shape) | (fed < 0) | (fed >= scores.shape[1])
    return Prediction(scores, total, faulty), cache, context


def _notes(plan: Plan, context: Context, choice: Choice) -> dict[str, Any]:
    """What each row leaves of this step, beside its move, under the names of `Hypotheses`."""
    notes = {
        "metrics": context.metrics if plan.search.output_metrics else None,
        "branches": None if choice.branch is None else Labels(choice.branch.reshape(-1), BRANCHES),
    }
    if plan.search.output_attentions:
        weights = metrics.attention_weights(context.extras, context.tokens.shape[1])
        notes |= zip(("attentions", "cross_attentions"), weights, strict=True)
    return jax.tree.map(lambda array: array.reshape(*choice.sums.shape, *array.shape[1:]), notes)


def step(plan: Plan, tokens_to_scores: TokensToScores, state: SearchState) -> SearchState:
    """At least one more token for each row that is not done."""
    if plan.search.prompt_lookup_num_tokens:
        return lookup.step(plan, tokens_to_scores, state, functools.partial(_step_once, plan))
    return _step_once(plan, tokens_to_scores, state)


def _step_once(plan: Plan, tokens_to_scores: TokensToScores, state: SearchState) -> SearchState:
    """The first step also makes room for the notes."""
    prediction, cache, context = _predict(plan, tokens_to_scores, state)
    choice = (beams if plan.is_beam_search else samples).choose(plan, state, prediction, context)
    move, history, rows = choice.move, state.history, jnp.arange(len(state.step))
    if plan.is_beam_search:
        cache, history = caches.follow(cache, move.parent), pick(history, move.parent)
    # A finished row writes past the end, which is dropped.
    at = jnp.where(state.done, history.shape[2], state.step)

    def record(trace: Any, new: Any) -> Any:
        if trace is None:
            trace = jax.tree.map(lambda new: jnp.zeros((len(new), plan.steps, *new.shape[1:]), new.dtype), new)
        return jax.tree.map(lambda trace, new: trace.at[rows, at].set(new, mode="drop"), trace, new)

    return state.replace(
        cache=cache,
        processor_state=choice.processor_state,
        step=state.step + ~state.done,
        done=state.done | choice.done,
        history=history.at[rows, :, state.prefix_length + at].set(move.token, mode="drop"),
        sums=choice.sums,
        last=move,
        trace=record(state.trace, move.replace(token=jnp.where(choice.sums > -jnp.inf, move.token, -1))),
        tally=choice.tally,
        stranded=choice.stranded,
        nodes=nodes_after(plan, state, move),
        notes=record(state.notes, _notes(plan, context, choice)) if plan.observes else None,
        finished=state.finished.where(state.done[:, None], choice.finished),
    )


def with_notes(plan: Plan, tokens_to_scores: TokensToScores, state: SearchState) -> SearchState:
    """Makes that room beforehand, as a compiled loop needs. Only the model can tell the notes' shapes."""
    if not plan.observes:
        return state
    shapes = jax.eval_shape(lambda state: step(plan, tokens_to_scores, state).notes, state)
    return state.replace(notes=jax.tree.map(jnp.zeros_like, shapes))


@jax.jit
def finish(plan: Plan, state: SearchState) -> Hypotheses:
    """Each row's results, which for a row that is not done are those so far."""
    found = _results(plan, state, state.finished, plan.num_beams if plan.keeps_trace else plan.num_results)
    if state.stranded is not None and plan.beam_search.return_live:
        found = found.replace(live=_results(plan, state, state.stranded, plan.num_beams))
    if plan.keeps_trace:
        taken = jnp.arange(plan.steps)[None, :, None] < state.step[:, None, None]
        found = found.replace(trace=state.trace.replace(token=jnp.where(taken, state.trace.token, -1)))
    return found


def _results(plan: Plan, state: SearchState, ended: Finished, count: int) -> Hypotheses:
    """Follows the parents of the best ones back through the trace."""
    if plan.is_beam_search and (plan.has_phrases or plan.group_size < plan.num_beams):
        ended = pick(ended, jnp.argsort(-ended.score, axis=1))
    best = jax.tree.map(lambda array: array[:, :count], ended)
    longest, (batch, count) = best.length.max(), best.length.shape

    def back(turn: Int[Array, ""], carry: tuple[Array, Move]) -> tuple[Array, Move]:
        (beam, path), at = carry, longest - 1 - turn
        earlier = pick(jax.tree.map(lambda trace: trace[:, at], state.trace), beam)
        move = jax.tree.map(functools.partial(jnp.where, at >= best.length - 1), best.last, earlier)
        return move.parent, jax.tree.map(lambda path, new: path.at[:, :, at].set(new), path, move)

    blank = jax.tree.map(lambda array: jnp.zeros((batch, count, plan.steps), array.dtype), best.last)
    _, path = jax.lax.fori_loop(0, longest, back, (best.last.parent, blank))
    steps = jnp.arange(plan.steps)[None, None]
    real = steps < best.length[:, :, None]

    def along(notes: Array) -> Array:
        taken = notes[jnp.arange(batch)[:, None, None], steps, path.parent]
        return jnp.where(real.reshape(*real.shape, *[1] * (taken.ndim - 3)), taken, 0)

    return Hypotheses(
        tokens=jnp.where(real, path.token, state.settings.pad_token_id[:, None, None]),
        lengths=best.length,
        scores=best.score,
        token_log_probs=jnp.where(real, path.log_prob, 0),
        finish_reason=Labels(best.reason, REASONS),
        **jax.tree.map(along, state.notes or {}),
    )
