"""Recordings as mono samples at 16 kHz, from arrays and from whatever PyAV decodes."""

import contextlib
import os
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from ...configs.extras import require
from ...configs.speech import SAMPLE_RATE

Samples = Float[np.ndarray, " samples"]

# Full scale is 1. Mixing can pass that a little, while integers that were only cast to floats reach thousands.
_LOUDEST = 16
# These formats state a length that is counted, where others may guess it from the bit rate.
_EXACT_LENGTH = {"flac", "mp4", "aiff"}
_LENGTH_TOLERANCE = 0.5


class BadAudio(ValueError):
    """A recording cannot be used. The message has no subject: "is empty"."""


def is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def checked_samples(item: Any) -> Samples:
    """An array of one recording's samples as float32, with 16-bit integers scaled to between -1 and 1."""
    if not hasattr(item, "__array__"):
        raise BadAudio(f"must be a path, or an array of samples at 16 kHz, got {type(item).__name__}")
    samples = np.asarray(item)
    if samples.ndim != 1:
        raise BadAudio(
            f"has the shape {list(samples.shape)}, but a recording has one axis; "
            "take the mean of its channels, or pass a list of recordings"
        )
    if not len(samples):
        raise BadAudio("is empty")
    if samples.dtype == np.int16:
        return samples / np.float32(2**15)
    if samples.dtype.kind != "f":
        raise BadAudio(f"is {samples.dtype}, whose full scale is not known; pass int16, or floats between -1 and 1")
    peak = max(samples.max(), -samples.min())
    if not peak <= _LOUDEST:
        raise BadAudio(f"has a sample of {peak:g}, but floats must be between -1 and 1; scale them to that")
    return samples.astype(np.float32, copy=False)


@contextlib.contextmanager
def _opened(path: Any) -> Generator[Any]:
    """The stream of a file's sound. Whatever goes wrong in reading it becomes `BadAudio`."""
    require("audio", "av")
    import av

    try:
        # Given a name, FFmpeg would follow a URL, and so it would inside a playlist.
        with open(os.path.expanduser(path), "rb") as file:
            if not file.peek(1):
                raise BadAudio("is empty")
            with av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
                stream = container.streams.best("audio")
                if stream is None:
                    raise BadAudio("has no sound track")
                yield stream
    except BadAudio:
        raise
    except (av.error.FFmpegError, ValueError) as error:
        raise BadAudio(f"is damaged, or is not audio: {getattr(error, 'strerror', error)}") from error
    except OSError as error:
        raise BadAudio(f"cannot be read: {error.strerror}") from error


def _stated_seconds(stream: Any) -> float | None:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return stream.container.duration and stream.container.duration / 1e6


def expected_seconds(item: Any) -> float | None:
    """How long a recording says that it is. None if that takes reading it. Raises for one that cannot be opened."""
    if not is_path(item):
        return len(checked_samples(item)) / SAMPLE_RATE
    if os.path.exists(item) and not os.path.isfile(item) and not os.path.isdir(item):
        return None  # A pipe can be read only once.
    with _opened(item) as stream:
        return _stated_seconds(stream)


def _frames(stream: Any) -> Iterator[Any]:
    """The decoded frames, and then None, which flushes a resampler."""
    for packet in stream.container.demux(stream):
        if packet.is_corrupt:
            raise BadAudio("is damaged or cut off")
        yield from packet.decode()
    yield None


def _pieces(path: Any) -> Generator[Samples]:
    with _opened(path) as stream:
        import av

        # A video's sound may start after its picture, and subtitles go by the picture.
        delay = (stream.start_time or 0) * stream.time_base - (stream.container.start_time or 0) / 1e6
        yield np.zeros(max(round(delay * SAMPLE_RATE), 0), np.float32)
        resampler = av.AudioResampler(format="flt", rate=SAMPLE_RATE)
        count = 0
        for frame in _frames(stream):
            for resampled in resampler.resample(frame):
                # FFmpeg's own mix to mono is louder than the channels, and leaves some out.
                piece = resampled.to_ndarray().reshape(resampled.samples, -1).mean(axis=1)
                count += len(piece)
                yield checked_samples(piece)
        if not count:
            raise BadAudio("has no samples")
        stated = _stated_seconds(stream) or 0
        is_exact = not _EXACT_LENGTH.isdisjoint(stream.container.format.name.split(","))
        if is_exact and count / SAMPLE_RATE < stated - _LENGTH_TOLERANCE:
            raise BadAudio(f"is cut off after {count / SAMPLE_RATE:.1f} of its {stated:.1f} seconds")


class AudioReader(contextlib.AbstractContextManager["AudioReader"]):
    """Reads a path or an array forwards, and holds no more of a file than was last asked for."""

    def __init__(self, item: Any) -> None:
        self._pieces = _pieces(item) if is_path(item) else (checked_samples(whole) for whole in [item])
        self._held = np.zeros(0, np.float32)
        self._start = 0

    def read(self, start: int, count: int) -> Samples:
        """`count` samples from `start` on, or fewer at the end. `start` must lie within what was read before."""
        held = [self._held[start - self._start :]]
        missing = count - len(held[0])
        while missing > 0 and (piece := next(self._pieces, None)) is not None:
            held.append(piece)
            missing -= len(piece)
        filled = [piece for piece in held if len(piece)] or held[:1]
        # A whole array stays a view.
        self._held = filled[0] if len(filled) == 1 else np.concatenate(filled)
        self._start = start
        return self._held[:count]

    def __exit__(self, *_: object) -> None:
        self._pieces.close()
