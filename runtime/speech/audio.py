"""Recordings as mono samples at 16 kHz, from arrays and from whatever PyAV decodes."""

import contextlib
import itertools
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
# A WAV file that was written to a pipe states a size from this on, or none.
_UNKNOWN_SIZE = 0x7F000000
# In seconds: what may be missing from a file that counts as whole, and how far off a frame's time may be without a gap.
_TOLERANCE = 0.5
_JITTER = 0.05
_CANCELLED = 0.01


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
    import av.error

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


def _mono(frame: Any) -> Samples:
    """The mean of a frame's channels. FFmpeg's own mix is louder than they are, and leaves some out."""
    channels = frame.to_ndarray().reshape(frame.samples, -1)
    mean = channels.mean(axis=1)
    energies = np.square(channels).sum(axis=0)
    # A miswired microphone gives two channels of opposite sign.
    cancels = np.square(mean).sum() < _CANCELLED * energies.mean()
    return checked_samples(channels[:, energies.argmax()] if cancels else mean)


def _frames(stream: Any) -> Iterator[Any]:
    """The decoded frames. Like a player, it passes over tags and junk between them, but it raises for real losses."""
    import av.error

    lost = 0.0
    for packet in stream.container.demux(stream):
        try:
            yield from packet.decode()
        except av.error.InvalidDataError:
            lost += (packet.duration or 0) * stream.time_base
    if lost > _TOLERANCE:
        raise BadAudio(f"is damaged: {lost:.1f} seconds cannot be decoded")


def _timeline(stream: Any) -> Iterator[Samples]:
    """The samples, with silence wherever the sound starts late or has a gap, since subtitles go by the picture."""
    import av

    expected = (stream.container.start_time or 0) / 1e6
    for _, alike in itertools.groupby(_frames(stream), lambda one: (one.rate, one.layout.name, one.format.name)):
        resampler = av.AudioResampler(format="flt", rate=SAMPLE_RATE)
        for frame in alike:
            start = expected if frame.time is None else frame.time
            gap = round((start - expected) * SAMPLE_RATE) if start - expected > _JITTER else 0
            for done in range(0, gap, SAMPLE_RATE):
                yield np.zeros(min(SAMPLE_RATE, gap - done), np.float32)
            expected = start + frame.samples / frame.rate
            yield from map(_mono, resampler.resample(frame))
        yield from map(_mono, resampler.resample(None))


def _missing_seconds(path: Any, stream: Any, found: float) -> float:
    """How much shorter a file is than its header says, as far as that can be told."""
    formats = set(stream.container.format.name.split(","))
    if formats & _EXACT_LENGTH:
        return (_stated_seconds(stream) or 0) - found
    if "wav" not in formats or not os.path.isfile(path):
        return 0
    # FFmpeg takes a WAV file's length from its size.
    stated = int(np.fromfile(path, "<u4", count=1, offset=4)[0])
    return 0 if stated >= _UNKNOWN_SIZE else found * (stated / os.path.getsize(path) - 1)


def _pieces(path: Any) -> Generator[Samples]:
    with _opened(path) as stream:
        seconds = 0.0
        for piece in _timeline(stream):
            seconds += len(piece) / SAMPLE_RATE
            yield piece
        if not seconds:
            raise BadAudio("has no samples")
        if (missing := _missing_seconds(os.path.expanduser(path), stream, seconds)) > _TOLERANCE:
            raise BadAudio(f"is cut off after {seconds:.1f} of its {seconds + missing:.1f} seconds")


class AudioReader(contextlib.AbstractContextManager["AudioReader"]):
    """Reads a path or an array forwards, and holds no more of a file than was last asked for."""

    def __init__(self, item: Any) -> None:
        self._pieces = _pieces(item) if is_path(item) else (checked_samples(whole) for whole in [item])
        self._held = np.zeros(0, np.float32)
        self._start = 0
        self._problem: BadAudio | None = None

    def read(self, start: int, count: int) -> Samples:
        """`count` samples from `start` on, or fewer at the end. `start` must lie within what was read before.

        A file ends where it is damaged, and reading at that end raises.
        """
        held = [self._held[start - self._start :]]
        missing = count - len(held[0])
        try:
            while missing > 0 and (piece := next(self._pieces, None)) is not None:
                held.append(piece)
                missing -= len(piece)
        except BadAudio as problem:
            self._problem = problem
        if self._problem is not None and missing == count:
            raise self._problem
        filled = [piece for piece in held if len(piece)] or held[:1]
        # A whole array stays a view.
        self._held = filled[0] if len(filled) == 1 else np.concatenate(filled)
        self._start = start
        return self._held[:count]

    def __exit__(self, *_: object) -> None:
        self._pieces.close()
