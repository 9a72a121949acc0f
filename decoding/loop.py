"""`init`, `step` and `finish`: the search that every driver runs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from . import cache as caches
from . import rules
from .builtin_processors import processor_of
from .hypotheses import CONTEXT, DEAD_END, EMPTY, EOS, LENGTH, NAN, FinishReasons, Hypotheses
from .plan import Plan, Settings
from .processors import Scores
from .scores import TokensToScores
from .state import Finished, Move, SearchState, choose_rows, pick
from .top_k import grouped, top_k


@functools.partial(jax.jit, static_argnames="plan")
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
        cache=caches.fork(cache, batch, num_beams, plan.steps),
        processor_state=None,
        settings=settings,
        prefix_length=lengths,
        limit=limit,
        step=zeros[:, 0],
        done=jnp.zeros(batch, bool),
        history=jnp.repeat(jnp.pad(prefix, ((0, 0), (0, plan.steps)))[:, None], num_beams, axis=1),
        # All the beams start out equal, so only one is live.
        sums=blank.log_prob.at[:, 1:].set(-jnp.inf),
        last=blank.replace(token=zeros + token[:, None]),
        trace=jax.tree.map(lambda array: jnp.repeat(array[:, None], plan.steps, axis=1), blank),
        finished=Finished(blank.log_prob - jnp.inf, zeros, zeros + EMPTY, blank),
    )
    state = state.replace(processor_state=processor_of(plan).init(state.context()))
    full = limit < 1
    return state.replace(done=full, finished=choose_rows(full, _cut_short(plan, state, CONTEXT), state.finished))


def _cut_short(plan: Plan, state: SearchState, reason: int) -> Finished:
    """The live beams, as results."""
    live = state.sums > -jnp.inf
    score = rules.score(plan, state, state.sums, state.step)
    return Finished(score, jnp.where(live, state.step[:, None], 0), jnp.where(live, reason, EMPTY), state.last)


def _log_total(scores: Scores) -> Float[Array, "rows 1"]:
    """What log-softmax subtracts: 0 for a row of -inf, and NaN for one that holds NaN or +inf."""
    # By groups, so that the search for candidates can share the pass.
    top = grouped(scores).max(axis=2).max(axis=1, keepdims=True)
    top = jnp.where(top == -jnp.inf, 0, top)
    total = jnp.exp(scores - top).sum(axis=1, keepdims=True)
    return top + jnp.log(jnp.where(total == 0, 1, total))


def _collect(
    plan: Plan, state: SearchState, sums: Float[Array, "batch count"], moves: Move
) -> tuple[Finished, Bool[Array, "batch count"]]:
    """The best finished sequences with this step's among them, and which candidates have ended."""
    length, num_beams = state.step + 1, plan.num_beams
    eos = (moves.token[:, :, None] == state.settings.eos_token_ids[:, None, :]).any(axis=2)
    ended = eos | (length >= state.limit)[:, None]
    finishing = ended & (sums > -jnp.inf) & (jnp.arange(sums.shape[1]) < num_beams)[None]
    if plan.search.forced_eos_token_id not in (None, ()):
        # The limit forced it, so the text was cut.
        eos &= (length < state.settings.limit(state.prefix_length))[:, None]
    cut = jnp.where(state.limit < state.settings.limit(state.prefix_length), CONTEXT, LENGTH)
    new = Finished(
        score=jnp.where(finishing, rules.score(plan, state, sums, length), -jnp.inf),
        length=jnp.where(finishing, length[:, None], 0),
        reason=jnp.where(finishing, jnp.where(eos, EOS, cut[:, None]), EMPTY),
        last=moves,
    )
    both = jax.tree.map(lambda old, new: jnp.concatenate([old, new.astype(old.dtype)], axis=1), state.finished, new)
    return pick(both, top_k(both.score, num_beams)[1]), ended


def _advance(state: SearchState, sums: Float[Array, "batch beams"], move: Move) -> SearchState:
    rows = jnp.arange(len(sums))
    # A finished row writes past the end, which is dropped.
    step = jnp.where(state.done, state.history.shape[2], state.step)
    history = pick(state.history, move.parent).at[rows, :, state.prefix_length + step].set(move.token, mode="drop")
    return state.replace(
        cache=caches.follow(state.cache, move.parent),
        processor_state=caches.follow(state.processor_state, move.parent),
        step=state.step + ~state.done,
        history=history,
        sums=sums,
        last=move,
        trace=jax.tree.map(lambda trace, new: trace.at[rows, step].set(new, mode="drop"), state.trace, move),
    )


def step(plan: Plan, tokens_to_scores: TokensToScores, state: SearchState) -> SearchState:
    """One more token for each row that is not done."""
    fed = state.last.token
    scores, cache, *extras = tokens_to_scores(fed.reshape(-1, 1), state.cache)
    scores = jnp.asarray(scores, jnp.float32)
    if scores.ndim != 2 or len(scores) != fed.size:
        raise ValueError(f"tokens_to_scores must return scores [{fed.size}, vocab], got {list(scores.shape)}")
    log_total, processor_state = _log_total(scores), state.processor_state

    def process(scores: Scores) -> Scores:
        nonlocal processor_state
        scores, processor_state = processor_of(plan).update(scores, processor_state, state.context(*extras))
        return scores

    sums, moves = rules.candidates(plan, state, scores, log_total, process)
    finished, ended = _collect(plan, state, sums, moves)
    live_sums, order = top_k(jnp.where(ended, -jnp.inf, sums), plan.num_beams)
    # Unused slots shadow the best beam: they then hold no cache of their own, and feed no banned token.
    move = pick(moves, jnp.where((live_sums > -jnp.inf) & ~state.done[:, None], order, order[:, :1]))
    after = _advance(state.replace(cache=cache, processor_state=processor_state, finished=finished), live_sums, move)

    faulty = jnp.isnan(log_total).reshape(fed.shape) | (fed < 0) | (fed >= scores.shape[1])
    broken = (faulty & state.live).any(axis=1) | jnp.isnan(sums).any(axis=1)
    exhausted = ~(live_sums[:, 0] > -jnp.inf)
    stuck = exhausted & (finished.reason[:, 0] == EMPTY)
    finished = choose_rows(stuck, _cut_short(plan, state, DEAD_END), finished)
    finished = choose_rows(broken, _cut_short(plan, state, NAN), finished)
    return after.replace(
        done=state.done | broken | exhausted | rules.settled(plan, after),
        finished=choose_rows(state.done, state.finished, finished),
    )


@functools.partial(jax.jit, static_argnames="plan")
def finish(plan: Plan, state: SearchState) -> Hypotheses:
    """Follows each result's parents back through the trace."""
    best = jax.tree.map(lambda array: array[:, : plan.num_results], state.finished)
    longest = best.length.max()

    def back(count: Int[Array, ""], carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        beam, tokens, log_probs = carry
        at = longest - 1 - count
        earlier = pick(jax.tree.map(lambda trace: trace[:, at], state.trace), beam)
        move = jax.tree.map(functools.partial(jnp.where, at >= best.length - 1), best.last, earlier)
        return move.parent, tokens.at[:, :, at].set(move.token), log_probs.at[:, :, at].set(move.log_prob)

    shape = (*best.length.shape, plan.steps)
    start = (best.last.parent, jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))
    _, tokens, log_probs = jax.lax.fori_loop(0, longest, back, start)
    real = jnp.arange(plan.steps)[None, None] < best.length[:, :, None]
    return Hypotheses(
        tokens=jnp.where(real, tokens, state.settings.pad_token_id[:, None, None]),
        lengths=best.length,
        scores=best.score,
        token_log_probs=jnp.where(real, log_probs, 0),
        finish_reason=FinishReasons(best.reason),
    )
