"""The teacher-forced loss, for padded or packed rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ..checks import as_token_ids, refuse
from ..tokens import Tokens
from .whole import EncoderDecoder, Model


def shift_targets(
    target_ids: Int[ArrayLike, "batch length"],
    start_token_id: int,
    segment_ids: Int[ArrayLike, "batch length"] | None = None,
) -> Int[Array, "batch length"]:
    """The decoder's inputs: for each target, the token before it in its segment, or the start token."""
    target_ids = as_token_ids(target_ids)
    tokens = Tokens.of(*target_ids.shape, segment_ids=segment_ids)
    # A segment's tokens need not stand together.
    order = jnp.argsort(tokens.segment, axis=1, stable=True)
    before = jnp.roll(jnp.take_along_axis(target_ids, order, axis=1), 1, axis=1)
    before = jnp.put_along_axis(target_ids, order, before, axis=1, inplace=False)
    return jnp.where(tokens.position == 0, start_token_id, before)


def teacher_forced_loss(
    model: Model,
    target_ids: Int[ArrayLike, "batch length"],
    *,
    lengths: Int[ArrayLike, " batch"] | None = None,
    segment_ids: Int[ArrayLike, "batch length"] | None = None,
    weights: Float[ArrayLike, "batch length"] | None = None,
    label_smoothing: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
    **options: Any,
) -> Float[Array, ""]:
    """The mean cross-entropy of the real target tokens, in nats.

    An encoder-decoder predicts every target, from its config's start token on. A decoder-only model predicts all but
    the first token of each row or segment.

    Args:
        weights: Of each target in the mean; 0 leaves out a prompt's tokens.
        label_smoothing: This much of each target's probability is spread over the whole vocabulary.
        **options: Go to the model, as `source_ids` and `source_lengths` or `source_segment_ids` do.
    """
    if not 0 <= label_smoothing < 1:
        raise ValueError(f"label_smoothing must be in [0, 1), got {label_smoothing}")
    targets = as_token_ids(target_ids)
    tokens, size = Tokens.of(*targets.shape, lengths=lengths, segment_ids=segment_ids), model.config.decoder.vocab_size
    real = tokens.segment != 0
    bad = real & ((targets < 0) | (targets >= size))
    refuse(
        bad, f"row {{row}} has the target {{value}}, but ids run from 0 to {size - 1}; to skip it, use weights", targets
    )
    options |= {"lengths": lengths, "segment_ids": segment_ids, "dropout_key": dropout_key}
    weights = jnp.where(real, jnp.ones(targets.shape) if weights is None else jnp.asarray(weights, jnp.float32), 0)
    if isinstance(model, EncoderDecoder):
        logits = model(token_ids=shift_targets(targets, model.config.decoder_start_token_id, segment_ids), **options)
    else:
        logits = model(token_ids=targets, **options)
        # The index of each token's successor, found by shifting the indices of the mirrored row.
        index = jnp.broadcast_to(jnp.arange(targets.shape[1])[None], targets.shape)
        after = shift_targets(index[:, ::-1], -1, tokens.segment[:, ::-1])[:, ::-1]
        targets, weights = (jnp.take_along_axis(array, after, axis=1) for array in (targets, weights))
        weights = jnp.where(after >= 0, weights, 0)
    chosen = jnp.take_along_axis(logits, targets[:, :, None], axis=2, mode="clip")[:, :, 0]
    losses = jax.nn.logsumexp(logits, axis=2) - (1 - label_smoothing) * chosen
    if label_smoothing:
        losses -= label_smoothing * logits.mean(axis=2)
    total = weights.sum()
    return jnp.where(bad.any(), jnp.nan, (weights * losses).sum() / jnp.where(total > 0, total, 1))
