"""How beam search chooses, under each rule: what finishes, and when a row stops."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .. import cache as caches
from ..endings import constrained, cut_reason, ending, meets, penalized, unfinished
from ..hypotheses import DEAD_END, EMPTY, NAN
from ..plan import Plan
from ..processors.builtin import processor_of
from ..processors.protocol import IDENTITY, Context
from ..state import Choice, Finished, Move, Prediction, SearchState, pick
from ..top_k import log_total, top_k
from .candidates import Candidates, Group, candidates

Tally = Int[Array, "batch 2"]


def _settled(
    plan: Plan, state: SearchState, best: Float[Array, "batch 1"], finished: Finished, tally: Tally
) -> Bool[Array, " batch"]:
    """Whether a group's finished sequences are final after this step, given its best live sum."""
    search, worst, length = plan.beam_search, finished.score[:, -1], state.step + 1
    if search.rule == "ctranslate2":
        enough = tally[:, 0] >= max(1, math.floor(plan.group_size * (search.patience or 1) + 0.5))
        top_is_final = (tally[:, 1] > 0) & (tally[:, 0] >= min(plan.num_results, plan.group_size))
        return jnp.where(state.settings.length_penalty == 0, top_is_final, enough)
    if search.rule == "axlearn":
        return worst > penalized(plan, state, best, state.limit + 1)[:, 0]
    hope = -jnp.inf if search.early_stopping is True else penalized(plan, state, best, length)[:, 0]
    if search.early_stopping == "never":
        hope = jnp.maximum(hope, penalized(plan, state, best, state.limit)[:, 0])
    return (worst > -jnp.inf) & (hope <= worst)


def _as_results(plan: Plan, state: SearchState, sums: Array, reason: Array, moves: Move) -> Finished:
    length, real = state.step + 1, (reason != EMPTY) & (sums > -jnp.inf)
    return Finished(
        score=jnp.where(real, penalized(plan, state, sums, length), -jnp.inf),
        length=jnp.where(real, length[:, None], 0),
        reason=jnp.where(real, reason, EMPTY).astype(jnp.int32),
        last=moves,
    )


def _advance(
    plan: Plan, state: SearchState, prediction: Prediction, group: Group, first: Array, finished: Finished, tally: Tally
) -> tuple[Choice, Bool[Array, " batch"]]:
    """One group's step, and whether it met a NaN. Its beams start at `first`."""

    def moves(chosen: Candidates) -> Move:
        return Move(chosen.token, chosen.parent + first, prediction.log_prob(chosen.parent + first, chosen.token))

    ends, going, broken = candidates(plan, state, group)
    reason = ending(plan, state, ends.token, group.stopped(ends), pick(group.nodes, ends.parent))
    new = _as_results(plan, state, ends.sums, jnp.where(reason == DEAD_END, EMPTY, reason), moves(ends))
    both = jax.tree.map(lambda old, new: jnp.concat([old, new], axis=1), finished, new)
    finished = pick(both, top_k(both.score, plan.group_size)[1])
    tally += jnp.stack([(new.reason != EMPTY).sum(axis=1), new.reason[:, 0] != EMPTY], axis=1).astype(jnp.int32)

    reason = jnp.where(meets(plan, pick(group.nodes, going.parent), going.token), cut_reason(state), DEAD_END)
    best = going.sums.max(axis=1, keepdims=True)
    done = ~(best[:, 0] > -jnp.inf) | (state.step + 1 >= state.limit) | _settled(plan, state, best, finished, tally)
    stranded = _as_results(plan, state, going.sums, reason, moves(going))
    return Choice(going.sums, stranded.last, finished, done, None, tally=tally, stranded=stranded), broken


def _in_groups(plan: Plan, state: SearchState, prediction: Prediction, beams: Group) -> tuple[Choice, Array]:
    """Each group in turn, shunning the tokens that the earlier ones took. `done` is for each beam."""
    (batch, num_beams, vocab_size), size = beams.scores.shape, plan.group_size
    assert state.tally is not None

    def one(taken: Array | None, first: Array) -> tuple[Array | None, tuple[Choice, Array]]:
        group, finished = jax.tree.map(
            lambda a: jax.lax.dynamic_slice_in_dim(a, first, size, 1), (beams, state.finished)
        )
        if taken is not None:
            group = group.replace(
                scores=group.scores - state.settings.diversity_penalty[:, None, None] * taken[:, None]
            )
        tally = jnp.take(jnp.asarray(state.tally), first // size, axis=1)
        choice, broken = _advance(plan, state, prediction, group, first, finished, tally)
        if taken is not None:
            taken = taken.at[jnp.arange(batch)[:, None], choice.move.token].add(choice.sums > -jnp.inf)
        done = jnp.repeat(choice.done[:, None], size, axis=1)
        return taken, (choice.replace(done=done, tally=jnp.expand_dims(choice.tally, 1)), broken[:, None])  # pyright: ignore[reportArgumentType]

    if size == num_beams:
        return one(None, jnp.int32(0))[1]
    found = jax.lax.scan(one, jnp.zeros((batch, vocab_size), jnp.float32), jnp.arange(0, num_beams, size, jnp.int32))[1]
    return jax.tree.map(lambda array: jax.lax.collapse(array.swapaxes(0, 1), 1, 3), found)


def choose(plan: Plan, state: SearchState, prediction: Prediction, context: Context) -> Choice:
    shape, processor, scores, total = state.sums.shape, processor_of(plan), prediction.scores, prediction.log_total
    # Normalising in the offsets saves a pass over the scores, but processors must see log-probs.
    on_logits = plan.beam_search.rule == "ctranslate2"
    if processor is not IDENTITY and not on_logits:
        scores, total = scores - total, jnp.zeros_like(total)
    scores, processor_state = processor.update(scores, state.processor_state, context)
    scores = constrained(plan, state, scores)
    if on_logits and scores is not prediction.scores:
        total = log_total(scores)
    stops = processor.stops and processor.stops(jnp.arange(scores.shape[1])[None], processor_state, context)
    scores, stops = jax.tree.map(lambda array: array.reshape(*shape, -1), (scores, stops))
    choice, broken = _in_groups(
        plan, state, prediction, Group(scores, state.sums - total.reshape(shape), stops, state.nodes)
    )
    assert choice.stranded is not None and state.stranded is not None

    broken = (prediction.faulty & state.live).any(axis=1) | broken.any(axis=1)
    done, sums = broken | choice.done.all(axis=1), jnp.where(choice.done, -jnp.inf, choice.sums)
    searching = jnp.repeat(state.live.reshape(len(done), -1, plan.group_size).any(axis=2), plan.group_size, axis=1)
    stranded = choice.stranded.where(searching, state.stranded)
    nothing, stuck = done & (choice.finished.reason == EMPTY).all(axis=1), (stranded.reason == EMPTY).all(axis=1)
    finished = stranded.where((nothing & plan.falls_back)[:, None], choice.finished)
    failure = unfinished(plan, state, jnp.where(broken, NAN, DEAD_END)[:, None])
    finished = failure.where((broken | (nothing & stuck))[:, None], finished)
    # Unused slots shadow the best beam: they then hold no cache of their own, and feed no banned token.
    move = pick(choice.move, jnp.where(sums > -jnp.inf, jnp.arange(shape[1])[None], sums.argmax(axis=1)[:, None]))
    processor_state = caches.follow(processor_state, move.parent)
    return Choice(sums, move, finished, done, processor_state, tally=choice.tally, stranded=stranded)
