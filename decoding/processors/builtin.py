"""The processors behind the search options, with transformers' meanings and order."""

import functools
from collections.abc import Callable, Iterator

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from ..control import if_needed
from ..plan import Plan
from . import timestamps  # noqa: F401 (importing it registers its builder)
from .protocol import Context, Processor, Scores, build_processor, completions, stateless, stop_when
from .stages import Stages
from .stops import ends_sequence, stop_strings


def _set(
    scores: Scores, tokens: Int[ArrayLike, "#rows ids"], where: Bool[Array, "rows #ids"], value: ArrayLike
) -> Scores:
    rows, vocab_size = scores.shape
    return scores.at[jnp.arange(rows)[:, None], jnp.where(where, tokens, vocab_size)].set(value, mode="drop")


def _penalize(scores: Scores, context: Context) -> Scores:
    settings = context.settings
    tokens = context.tokens
    rows = jnp.arange(len(scores))[:, None]
    index = jnp.arange(tokens.shape[1])[None]
    real = index < context.length[:, None]
    generated = real & (index >= context.prefix_length[:, None])
    scores = scores.at[rows, settings.bias_token_ids].add(settings.biases)
    seen = scores[rows, tokens]
    penalty = settings.repetition_penalty[:, None]
    seen = jnp.where(seen < 0, seen * penalty, seen / penalty)
    # A token that is set twice gets one value, and one that is added to twice gets both.
    scores = _set(_set(scores, tokens, real, seen), tokens, generated, seen - settings.presence_penalty[:, None])
    return scores.at[rows, tokens].add(jnp.where(generated, -settings.frequency_penalty[:, None], 0), mode="drop")


def penalties(scores: Scores, context: Context) -> Scores:
    """Logit bias, and then the repetition, presence and frequency penalties."""
    settings = context.settings
    used = (settings.repetition_penalty != 1) | (settings.presence_penalty != 0) | (settings.frequency_penalty != 0)
    return if_needed(used.any() | settings.biases.any(), lambda scores: _penalize(scores, context), scores)


def ban_ngrams(size: int, scores: Scores, context: Context) -> Scores:
    starts = context.tokens.shape[1] - size + 1
    if starts < 1:
        return scores
    matches = jnp.arange(starts)[None] + size <= context.length[:, None]
    recent = context.last_tokens(size - 1)
    for offset in range(size - 1):
        matches &= context.tokens[:, offset : offset + starts] == recent[:, offset, None]
    return _set(scores, context.tokens[:, size - 1 :], matches, -jnp.inf)


def ban_words(words: Int[Array, "words width"], scores: Scores, context: Context) -> Scores:
    last, matches = completions(words, context)
    single = words[None, :, -2] < 0
    # As in transformers, a word that is only EOS is no ban: the row could never end.
    only_eos = (context.settings.eos_token_ids[:, None] == last[:, :, None]).any(axis=2) & single
    return _set(scores, last, matches & ~only_eos, -jnp.inf)


def minimum_length(scores: Scores, context: Context) -> Scores:
    settings = context.settings
    early = (context.step < settings.min_new_tokens) | (context.length < settings.min_length)
    return _set(scores, settings.eos_token_ids, early[:, None] & (settings.eos_token_ids >= 0), -jnp.inf)


def _force(scores: Scores, tokens: Int[Array, " ids"], rows: Bool[Array, " rows"]) -> Scores:
    forced = jnp.full((1, scores.shape[1]), -jnp.inf).at[0, tokens].set(0)
    return jnp.where(rows[:, None], forced, scores)


def force_first(tokens: Int[Array, " ids"], scores: Scores, context: Context) -> Scores:
    return _force(scores, tokens, context.length == 1)


def force_last(tokens: Int[Array, " ids"], scores: Scores, context: Context) -> Scores:
    return _force(scores, tokens, context.step == context.settings.limit(context.prefix_length) - 1)


def suppress(tokens: Int[Array, " ids"], scores: Scores, context: Context) -> Scores:
    return scores.at[:, tokens].set(-jnp.inf)


def suppress_first(tokens: Int[Array, " ids"], forces_bos: bool, scores: Scores, context: Context) -> Scores:
    first = context.step == ((context.prefix_length == 1) & forces_bos)
    return _set(scores, tokens[None], first[:, None], -jnp.inf)


def _edits(plan: Plan) -> Iterator[Callable[[Scores, Context], Scores]]:
    lists = plan.lists
    if plan.has_penalties:
        yield penalties
    if plan.search.no_repeat_ngram_size:
        yield functools.partial(ban_ngrams, plan.search.no_repeat_ngram_size)
    if lists.bad_words is not None:
        yield functools.partial(ban_words, lists.bad_words)
    if plan.has_minimum:
        yield minimum_length
    if plan.forces_bos:
        yield functools.partial(force_first, lists.forced_first)
    if plan.forces_eos:
        yield functools.partial(force_last, lists.forced_last)
    if lists.suppressed is not None:
        yield functools.partial(suppress, lists.suppressed)
    if lists.suppressed_first is not None:
        yield functools.partial(suppress_first, lists.suppressed_first, plan.forces_bos)


def stages_of(plan: Plan) -> Stages:
    """All of a search's processors: ours, and then the user's."""
    processors: list[Processor] = [stateless(edit) for edit in _edits(plan)]
    if plan.lists.stop_sequences is not None:
        processors.append(stop_when(functools.partial(ends_sequence, plan.lists.stop_sequences)))
    if plan.lists.stop_strings is not None:
        processors.append(stop_strings(plan.lists.stop_strings))
    return Stages.of([*processors, *map(build_processor, plan.search.processors)])
