"""Checks that a decoder gives the same logits however its tokens are fed."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from ...decoding import cache as caches
from ...layers.models.whole import EncoderDecoder

Ids = Int[np.ndarray, "batch length"]
Logits = Float[np.ndarray, "batch length vocab"]


class DecoderMismatch(AssertionError):
    """Its message names the way of feeding, and the first position at which the logits differ."""


def _stepped(decoder: Any, states: Any, ids: Ids) -> Logits:
    found = []
    for position in range(ids.shape[1]):
        states, logits = decoder.extend_step(states, ids[:, position : position + 1])
        found.append(np.asarray(logits, np.float32))
    return np.concatenate(found, axis=1)


def _ways(decoder: Any, ids: Ids, options: dict[str, Any]) -> Iterator[tuple[str, Logits, Any]]:
    """Each way's name and logits, and the position at which each row's start."""
    batch, length = ids.shape
    rows, sizes = np.arange(batch), {"max_sequence_length": length}
    yield "stepping", _stepped(decoder, decoder.init_states(batch_size=batch, **sizes, **options), ids), 0 * rows

    held = np.maximum(length // 2 - rows, 1).astype(np.int32)
    rest = np.take_along_axis(ids, held[:, None] + np.arange(length - held.max())[None], axis=1)
    states = decoder.prefill_states(ids, lengths=held, **sizes, **options)
    yield "stepping after a prefill of uneven rows", _stepped(decoder, states, rest), held

    # Each row's second beam is fed other tokens, and then takes over from the first.
    states, found = caches.fork(states, batch, 2, rest.shape[1]), []
    for step in range(rest.shape[1]):
        right = step % 2
        fed = np.where(np.arange(2)[None] == right, rest[:, step, None], ids[:, :1])
        states, logits = decoder.extend_step(states, fed.reshape(-1, 1))
        found.append(np.asarray(logits, np.float32)[right::2])
        states = caches.follow(states, jax.numpy.full((batch, 2), right))
    yield "stepping in beams that change parent", np.concatenate(found, axis=1), held

    alone = [decoder(ids[[row]], **jax.tree.map(lambda a, row=row: a[row : row + 1], options)) for row in rows]
    yield "a full pass of each row alone", np.concatenate(alone), 0 * rows


def check_decoder(
    decoder: Any, token_ids: Any = None, *, vocab_size: int | None = None, tolerance: float = 1e-4, **options: Any
) -> None:
    """Raises `DecoderMismatch` unless stepping, prefill, beams and single rows agree with a full pass of the batch.

    Args:
        decoder: Has `Decoder`'s call, `init_states`, `prefill_states` and `extend_step`.
        token_ids: At least 2 rows of 4 tokens. By default, 3 rows of 12 random ones below `vocab_size`.
        tolerance: Relative to the largest logit. 16-bit weights need more.
        **options: Arrays with a row for each input, such as `cross_attention_data`, for all but `extend_step`.
    """
    if isinstance(decoder, EncoderDecoder):
        raise ValueError("of an EncoderDecoder, check its .decoder, with cross_attention_data")
    if token_ids is None:
        if (size := vocab_size or getattr(getattr(decoder, "config", None), "vocab_size", None)) is None:
            raise ValueError("check_decoder needs token_ids or vocab_size")
        batch = next((len(leaf) for leaf in jax.tree.leaves(options)), 3)
        token_ids = np.random.default_rng(0).integers(0, size, (batch, 12), np.int32)
    elif vocab_size is not None:
        raise ValueError("give token_ids or vocab_size, not both")
    if (ids := np.asarray(token_ids)).ndim != 2 or len(ids) < 2 or ids.shape[1] < 4:
        raise ValueError(f"check_decoder needs at least 2 rows of 4 tokens, got shape {list(ids.shape)}")
    with jax.default_matmul_precision("float32"):
        full = np.asarray(decoder(ids, **options), np.float32)
        limit = tolerance * np.abs(full[np.isfinite(full)]).max(initial=1)
        for way, found, starts in _ways(decoder, ids, options):
            positions = starts[:, None] + np.arange(found.shape[1])[None]
            expected = np.take_along_axis(full, positions[:, :, None], axis=1)
            wrong = ~np.isclose(found, expected, rtol=0, atol=limit).all(axis=2)
            if wrong.any():
                row, step = min(np.argwhere(wrong).tolist(), key=lambda at: positions[at[0], at[1]])
                gap = np.abs(found[row, step] - expected[row, step]).max()
                raise DecoderMismatch(
                    f"{way} first differs from the full pass at position {positions[row, step]} of row {row}, "
                    f"by {gap:.2g} (the limit is {limit:.2g})"
                )
