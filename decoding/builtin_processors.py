"""The processors behind the search options, with transformers' meanings and order."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from ..configs.search import as_ids
from .plan import Plan
from .processors import Context, Processor, Scores, build_processor, chain, stateless


def _set(
    scores: Scores, tokens: Int[ArrayLike, "#rows ids"], where: Bool[Array, "rows #ids"], value: ArrayLike
) -> Scores:
    rows, vocab_size = scores.shape
    return scores.at[jnp.arange(rows)[:, None], jnp.where(where, tokens, vocab_size)].set(value, mode="drop")


def _last_tokens(context: Context, count: int) -> Int[Array, "rows count"]:
    """With -1 before the row's first token."""
    index = context.length[:, None] + jnp.arange(-count, 0)[None]
    return jnp.where(index >= 0, jnp.take_along_axis(context.tokens, index, axis=1, mode="clip"), -1)


def repetition_penalty(scores: Scores, context: Context) -> Scores:
    seen = jnp.take_along_axis(scores, context.tokens, axis=1, mode="clip")
    penalty = context.settings.repetition_penalty[:, None]
    real = jnp.arange(context.tokens.shape[1])[None] < context.length[:, None]
    return _set(scores, context.tokens, real, jnp.where(seen < 0, seen * penalty, seen / penalty))


def ban_ngrams(size: int, scores: Scores, context: Context) -> Scores:
    starts = context.tokens.shape[1] - size + 1
    if starts < 1:
        return scores
    matches = jnp.arange(starts)[None] + size <= context.length[:, None]
    recent = _last_tokens(context, size - 1)
    for offset in range(size - 1):
        matches &= context.tokens[:, offset : offset + starts] == recent[:, offset, None]
    return _set(scores, context.tokens[:, size - 1 :], matches, -jnp.inf)


def ban_words(words: tuple[tuple[int, ...], ...], scores: Scores, context: Context) -> Scores:
    longest = max(map(len, words))
    table = np.array([(-1,) * (longest - len(word)) + word for word in words], np.int32)[None]
    heads, last = table[:, :, :-1], table[:, :, -1]
    matches = ((heads == _last_tokens(context, longest - 1)[:, None]) | (heads < 0)).all(axis=2)
    # As in transformers, a word that is only EOS is no ban: the row could never end.
    only_eos = (context.settings.eos_token_ids[:, None] == last[:, :, None]).any(axis=2) & (heads < 0).all(axis=2)
    return _set(scores, last, matches & ~only_eos, -jnp.inf)


def minimum_length(scores: Scores, context: Context) -> Scores:
    settings = context.settings
    early = (context.step < settings.min_new_tokens) | (context.length < settings.min_length)
    return _set(scores, settings.eos_token_ids, early[:, None] & (settings.eos_token_ids >= 0), -jnp.inf)


def _force(scores: Scores, tokens: tuple[int, ...], rows: Bool[Array, " rows"]) -> Scores:
    forced = jnp.full((1, scores.shape[1]), -jnp.inf).at[0, np.array(tokens)].set(0)
    return jnp.where(rows[:, None], forced, scores)


def force_first(tokens: tuple[int, ...], scores: Scores, context: Context) -> Scores:
    return _force(scores, tokens, context.length == 1)


def force_last(tokens: tuple[int, ...], scores: Scores, context: Context) -> Scores:
    return _force(scores, tokens, context.step == context.settings.limit(context.prefix_length) - 1)


def suppress(tokens: tuple[int, ...], scores: Scores, context: Context) -> Scores:
    return scores.at[:, np.array(tokens)].set(-jnp.inf)


def suppress_first(tokens: tuple[int, ...], forces_bos: bool, scores: Scores, context: Context) -> Scores:
    first = context.step == ((context.prefix_length == 1) & forces_bos)
    return _set(scores, np.array([tokens]), first[:, None], -jnp.inf)


def processor_of(plan: Plan) -> Processor:
    search, bind = plan.search, functools.partial
    bos, eos = as_ids(search.forced_bos_token_id), as_ids(search.forced_eos_token_id)
    edits: list[Any] = [
        plan.has_repetition_penalty and repetition_penalty,
        search.no_repeat_ngram_size and bind(ban_ngrams, search.no_repeat_ngram_size),
        search.bad_words_ids and bind(ban_words, search.bad_words_ids),
        plan.has_minimum and minimum_length,
        bos and bind(force_first, bos),
        eos and bind(force_last, eos),
        search.suppress_tokens and bind(suppress, search.suppress_tokens),
        search.begin_suppress_tokens and bind(suppress_first, search.begin_suppress_tokens, bool(bos)),
    ]
    return chain(*(stateless(edit) for edit in edits if edit), *map(build_processor, search.processors))
