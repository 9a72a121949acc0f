"""Whisper's rules for where timestamps stand among the text."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ...configs.speech import TimestampRules
from ..control import if_needed
from ..prefixes import last_tokens
from ..top_k import row_max
from .protocol import Context, Processor, Scores, build_processor, stateless


def _in_order(rules: TimestampRules, context: Context, vocab_size: int) -> Bool[Array, "rows vocab"]:
    """The tokens that keep a row in the form: opening time, text, closing time, and so on."""
    zero = rules.no_timestamps_token_id + 1
    step = context.step[:, None]
    before_last, last = jnp.split(context.last_tokens(2), 2, axis=1)
    after_time = (step >= 1) & (last >= zero)
    has_closed = after_time & (step >= 2) & (before_last < zero)
    has_opened = after_time & ~has_closed
    index = jnp.arange(context.tokens.shape[1])[None]
    generated = (index >= context.prefix_length[:, None]) & (index < context.length[:, None])
    latest = jnp.where(generated, context.tokens, 0).max(axis=1, keepdims=True)
    # A segment may open when the one before it closed, but must last a moment.
    earliest = jnp.maximum(jnp.where(has_closed, latest, latest + 1), zero)
    token = jnp.arange(vocab_size)[None]
    is_time = (token >= earliest) & ~has_opened
    if rules.max_initial_timestamp_index is not None:
        is_time &= (step > 0) | (token <= zero + rules.max_initial_timestamp_index)
    is_other = (step > 0) & (token < rules.no_timestamps_token_id) & (~has_closed | (token >= rules.eos_token_id))
    return is_time | is_other


def _follow(rules: TimestampRules, scores: Scores, context: Context) -> Scores:
    zero = rules.no_timestamps_token_id + 1
    vocab_size = scores.shape[1]
    if vocab_size <= zero:
        raise ValueError(f"the timestamps start at id {zero}, but the vocabulary has only {vocab_size} tokens")
    is_timed = last_tokens(context.tokens, context.prefix_length) != rules.no_timestamps_token_id

    def timed(scores: Scores) -> Scores:
        allowed = jnp.where(_in_order(rules, context, vocab_size) | ~is_timed[:, None], scores, -jnp.inf)
        # Neighbouring times divide their probability, so they compete with the best other token as one.
        is_due = jax.nn.logsumexp(allowed[:, zero:], axis=1) > row_max(allowed[:, :zero])[:, 0]
        return jnp.where((is_due & is_timed)[:, None] & (jnp.arange(vocab_size)[None] < zero), -jnp.inf, allowed)

    return if_needed(is_timed.any(), timed, scores)


@build_processor.register
def _build(rules: TimestampRules) -> Processor:
    return stateless(functools.partial(_follow, rules))
