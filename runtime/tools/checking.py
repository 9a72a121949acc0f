"""Checks that a decoder gives the same logits however its tokens are fed."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from ...decoding import cache as caches
from ...decoding.model import Capacity, Source
from ...decoding.partition import map_arrays
from ...layers.kernels.precision import full_float32
from ...layers.models.whole import EncoderDecoder
from ..engine.devices import without_dropout
from ..models.step_model import StepModel

Ids = Int[np.ndarray, "batch length"]


class DecoderMismatch(AssertionError):
    """Its message names the way of feeding, and the first position at which the logits differ."""


class _Way(NamedTuple):
    """The logits of one way of feeding the tokens, and the position at which each row's start."""

    name: str
    logits: Float[np.ndarray, "batch steps vocab"]
    starts: Int[np.ndarray, " batch"]


class _Subject(NamedTuple):
    """What is checked, however it is called.

    Attributes:
        full: The logits of a full pass of some rows, by their indices.
        prefill: The cache after each row's first tokens or, for None, an empty one.
    """

    full: Callable[[np.ndarray], Any]
    prefill: Callable[[Any], Any]
    extend_step: Callable[[Any, Any], tuple[Any, Any]]


def _decoder(decoder: Any, ids: Ids, options: dict[str, Any]) -> _Subject:
    sizes = {"max_sequence_length": ids.shape[1]}

    def full(rows: np.ndarray) -> Any:
        return decoder(ids[rows], **jax.tree.map(lambda array: array[rows], options))

    def prefill(lengths: Any) -> Any:
        if lengths is None:
            return decoder.init_states(batch_size=len(ids), **sizes, **options)
        return decoder.prefill_states(ids, lengths=lengths, **sizes, **options)

    return _Subject(full, prefill, decoder.extend_step)


def _step_model(model: StepModel, full_pass: Callable[..., Any], ids: Ids, sources: Any) -> _Subject:
    """`encode` is given padded sources, and the full pass each source as it is, so a leak of padding shows."""
    batch, length = ids.shape
    source = None
    if (spec := model.spec.source) is not None:
        if sources is None:
            sizes = [min(3 + 2 * row, spec.max_positions or np.inf) for row in range(batch)]
            sources = [np.random.default_rng(row).integers(0, spec.vocab_size, int(sizes[row])) for row in range(batch)]
        if len(sources) != batch:
            raise ValueError(f"there are {len(sources)} sources for {batch} rows of tokens")
        sources = [jnp.asarray(one) for one in sources]
        width = max(map(len, sources))
        padded = [jnp.pad(one, [(0, width - len(one))] + [(0, 0)] * (one.ndim - 1)) for one in sources]
        source = Source(jnp.stack(padded), jnp.array([len(one) for one in sources]))
    elif sources is not None:
        raise ValueError("sources have no use, since the model has no encode")

    def full(rows: np.ndarray) -> Any:
        return [
            full_pass(model.params, None if sources is None else sources[row], jnp.asarray(ids[row])) for row in rows
        ]

    def prefill(lengths: Any) -> Any:
        capacity = Capacity(source=0 if source is None else np.shape(source.values)[1] + 1, prompt=length, steps=0)
        if lengths is None:
            return model.prefill_cache(jnp.asarray(ids[:, :0]), jnp.zeros(batch, jnp.int32), source, capacity)
        return model.prefill_cache(jnp.asarray(ids), jnp.asarray(lengths), source, capacity)

    return _Subject(full, prefill, jax.jit(functools.partial(StepModel.extend_step, model)))


def _stepped(subject: _Subject, cache: Any, ids: Ids) -> Float[np.ndarray, "batch length vocab"]:
    found = []
    for position in range(ids.shape[1]):
        cache, logits = subject.extend_step(cache, ids[:, position : position + 1])
        found.append(np.asarray(logits, np.float32))
    return np.concatenate(found, axis=1)


def _in_beams(subject: _Subject, cache: Any, ids: Ids, decoys: np.ndarray) -> Float[np.ndarray, "batch length vocab"]:
    """Of each row's two beams, one is fed a decoy, and then takes over from the other."""
    batch, length = ids.shape
    cache = caches.fork(cache, batch, 2, length)
    found = []
    for step in range(length):
        right = step % 2
        fed = np.where(np.arange(2)[None] == right, ids[:, step, None], decoys)
        cache, logits = subject.extend_step(cache, fed.reshape(-1, 1))
        found.append(np.asarray(logits, np.float32)[right::2])
        cache = caches.follow(cache, jnp.full((batch, 2), right))
    return np.concatenate(found, axis=1)


def _ways(subject: _Subject, ids: Ids) -> Iterator[_Way]:
    batch, length = ids.shape
    rows = np.arange(batch)
    yield _Way("stepping", _stepped(subject, subject.prefill(None), ids), np.zeros_like(rows))

    held = np.maximum(length // 2 - rows, 1).astype(np.int32)
    rest = np.take_along_axis(ids, held[:, None] + np.arange(length - held.max())[None], axis=1)
    cache = subject.prefill(held)
    yield _Way("stepping after a prefill of uneven rows", _stepped(subject, cache, rest), held)
    yield _Way("stepping in beams that change parent", _in_beams(subject, cache, rest, ids[:, :1]), held)

    alone = np.concatenate([np.asarray(subject.full(rows[row : row + 1]), np.float32) for row in rows])
    yield _Way("a full pass of each row alone", alone, np.zeros_like(rows))


def _compare(way: _Way, full: np.ndarray, limit: float) -> None:
    positions = way.starts[:, None] + np.arange(way.logits.shape[1])[None]
    expected = np.take_along_axis(full, positions[:, :, None], axis=1)
    wrong = ~np.isclose(way.logits, expected, rtol=0, atol=limit).all(axis=2)
    if wrong.any():
        row, step = min(np.argwhere(wrong).tolist(), key=lambda at: positions[at[0], at[1]])
        gap = np.abs(way.logits[row, step] - expected[row, step]).max()
        raise DecoderMismatch(
            f"{way.name} first differs from the full pass at position {positions[row, step]} of row {row}, "
            f"by {gap:.2g} (the limit is {limit:.2g})"
        )


def _token_ids(decoder: Any, given: Any, vocab_size: int | None, batch: int) -> Ids:
    if given is not None and vocab_size is not None:
        raise ValueError("give token_ids or vocab_size, not both")
    if given is None:
        sizes = decoder if isinstance(decoder, StepModel) else getattr(decoder, "config", None)
        vocab_size = vocab_size or getattr(sizes, "vocab_size", None)
        if vocab_size is None:
            raise ValueError("check_decoder needs token_ids or vocab_size")
        length = min(12, getattr(sizes, "max_positions", None) or 12)
        given = np.random.default_rng(0).integers(0, vocab_size, (batch, length), np.int32)
    ids = np.asarray(given)
    if ids.ndim != 2 or len(ids) < 2 or ids.shape[1] < 4:
        raise ValueError(f"check_decoder needs at least 2 rows of 4 tokens, got shape {list(ids.shape)}")
    return ids


@full_float32()
def check_decoder(
    decoder: Any,
    token_ids: Any = None,
    *,
    full_pass: Callable[..., Any] | None = None,
    sources: Any = None,
    vocab_size: int | None = None,
    tolerance: float = 1e-4,
    **options: Any,
) -> None:
    """Raises `DecoderMismatch` unless stepping, prefill, beams and single rows agree with a full pass.

    Args:
        decoder: A `StepModel`, or anything with `Decoder`'s call, `init_states`, `prefill_states` and `extend_step`.
        token_ids: At least 2 rows of 4 tokens. By default, 3 rows of 12 random ones below `vocab_size`.
        full_pass: For a `StepModel`, `(params, source, token_ids [length]) -> scores [length, vocab]`.
            The source has no padding, and is None for a model without `encode`.
        sources: For a `StepModel` with `encode`, each row's ids or features. By default, random ids of unequal lengths.
        tolerance: Relative to the largest logit. 16-bit weights need more.
        **options: Arrays with a row for each input, such as `cross_attention_data`, for all but `extend_step`.
    """
    if isinstance(decoder, EncoderDecoder):
        raise ValueError("of an EncoderDecoder, check its .decoder, with cross_attention_data")
    batch = next((len(leaf) for leaf in jax.tree.leaves(options)), 3) if sources is None else len(sources)
    ids = _token_ids(decoder, token_ids, vocab_size, batch)
    if isinstance(decoder, StepModel):
        if full_pass is None or options:
            raise ValueError(
                "a StepModel is checked against full_pass=(params, source, token_ids), with no other arrays"
            )
        subject = _step_model(map_arrays(jnp.asarray, without_dropout(decoder)), full_pass, ids, sources)
    elif full_pass is not None or sources is not None:
        raise ValueError("full_pass and sources are for a StepModel; any other decoder's own call is its full pass")
    else:
        subject = _decoder(decoder, ids, options)
    with jax.default_matmul_precision("float32"):
        full = np.asarray(subject.full(np.arange(len(ids))), np.float32)
        limit = tolerance * float(np.abs(full[np.isfinite(full)]).max(initial=1))
        for way in _ways(subject, ids):
            _compare(way, full, limit)
