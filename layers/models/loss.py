"""The teacher-forced loss, for padded or packed rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ..checks import Unchecked, as_token_ids, refuse
from ..tokens import Tokens
from .whole import EncoderDecoder, WholeModel


def shift_targets(
    target_ids: Int[ArrayLike, "batch length"] | Unchecked,
    start_token_id: int,
    segment_ids: Int[ArrayLike, "batch length"] | Unchecked | None = None,
) -> Int[Array, "batch length"]:
    """The decoder's inputs: for each target, the token before it in its segment, or the start token."""
    target_ids = as_token_ids(target_ids)
    tokens = Tokens.of(*target_ids.shape, segment_ids=segment_ids)
    # A segment's tokens need not stand together.
    order = jnp.argsort(tokens.segment, axis=1, stable=True)
    before = jnp.roll(jnp.take_along_axis(target_ids, order, axis=1), 1, axis=1)
    before = jnp.put_along_axis(target_ids, order, before, axis=1, inplace=False)
    return jnp.where(tokens.position == 0, start_token_id, before)


def _successors(tokens: Tokens) -> Int[Array, "batch length"]:
    """The index of the token after each one in its segment, or -1. In the mirrored row, that token comes before it."""
    index = jnp.broadcast_to(jnp.arange(tokens.segment.shape[1])[None], tokens.segment.shape)
    mirrored = shift_targets(jnp.flip(index, axis=1), -1, jnp.flip(tokens.segment, axis=1))
    return jnp.flip(mirrored, axis=1)


def _token_weights(weights: Unchecked | None, tokens: Tokens) -> Float[Array, "batch length"]:
    """A weight for each target, which is 0 under padding."""
    batch, length = tokens.segment.shape
    weights = jnp.ones((batch, length)) if weights is None else jnp.asarray(weights, jnp.float32)
    # With one axis, a weight for each row could be taken for a weight for each position.
    if weights.ndim != 2 or weights.shape[0] not in (1, batch) or weights.shape[1] not in (1, length):
        raise ValueError(f"weights must be [{batch} or 1, {length} or 1], got {list(weights.shape)}")
    return jnp.where(tokens.real, weights, 0)


def _cross_entropy(
    logits: Float[Array, "batch length vocab"], targets: Int[Array, "batch length"], label_smoothing: float | int
) -> Float[Array, "batch length"]:
    chosen = jnp.take_along_axis(logits, targets[:, :, None], axis=2, mode="clip")[:, :, 0]
    losses = jax.nn.logsumexp(logits, axis=2) - (1 - label_smoothing) * chosen
    if label_smoothing:
        losses -= label_smoothing * logits.mean(axis=2)
    return losses


def _weighted_mean(losses: Float[Array, "batch length"], weights: Float[Array, "batch length"]) -> Float[Array, ""]:
    """The weighted sum over the weights' magnitudes, since signed weights may add up to nothing. No weight gives 0."""
    total = jnp.abs(weights).sum()
    return (weights * losses).sum() / jnp.where(total > 0, total, 1)


def teacher_forced_loss(
    model: WholeModel,
    target_ids: Int[ArrayLike, "batch length"] | Unchecked,
    *,
    lengths: Int[ArrayLike, " batch"] | Unchecked | None = None,
    segment_ids: Int[ArrayLike, "batch length"] | Unchecked | None = None,
    weights: Float[ArrayLike, "#batch #length"] | Unchecked | None = None,
    label_smoothing: float | int = 0.0,
    dropout_key: PRNGKeyArray | None = None,
    **options: Any,
) -> Float[Array, ""]:
    """The mean cross-entropy of the real target tokens, in nats.

    An encoder-decoder predicts every target, from its config's start token on. A decoder-only model predicts all but
    the first token of each row or segment.

    Args:
        weights: Of each target in the mean; 0 leaves out a prompt's tokens. They may be negative, as advantages are:
            the weighted sum is divided by the sum of their magnitudes.
        label_smoothing: This much of each target's probability is spread over the whole vocabulary.
        **options: Go to the model, as `source_ids` and `source_lengths` or `source_segment_ids` do.
    """
    if not 0 <= label_smoothing < 1:
        raise ValueError(f"label_smoothing must be in [0, 1), got {label_smoothing}")
    targets = as_token_ids(target_ids)
    tokens = Tokens.of(*targets.shape, lengths=lengths, segment_ids=segment_ids)
    size = model.config.decoder.vocab_size
    bad = tokens.real & ((targets < 0) | (targets >= size))
    message = f"row {{row}} has the target {{value}}, but ids run from 0 to {size - 1}; to skip it, use weights"
    refuse(bad, message, targets)
    options |= {"lengths": lengths, "segment_ids": segment_ids, "dropout_key": dropout_key}
    weights = _token_weights(weights, tokens)
    if isinstance(model, EncoderDecoder):
        logits = model(token_ids=shift_targets(targets, model.config.decoder_start_token_id, segment_ids), **options)
    else:
        logits = model(token_ids=targets, **options)
        after = _successors(tokens)
        targets = jnp.take_along_axis(targets, after, axis=1)
        weights = jnp.where(after >= 0, jnp.take_along_axis(weights, after, axis=1), 0)
    loss = _weighted_mean(_cross_entropy(logits, targets, label_smoothing), weights)
    return jnp.where(bad.any(), jnp.nan, loss)
