"""Finds the stretches that cannot hold speech, and chooses windows that leave them out.

Whisper makes up text for silence. Speech rises and falls several times a second, so sound that does not, whether it is
digital silence, hiss or hum, has none. That holds at any volume.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from ...configs.speech import FRAME_STEP, SAMPLE_RATE
from .audio import Samples
from .features import mel_levels

# In samples. Sound is judged in blocks of a tenth of a second.
BLOCK = SAMPLE_RATE // 10
_BANDS = 8
_BINS_IN_BAND = 10
# Levels are in powers of ten. This one is a little above the rounding of 16-bit samples.
_FLOOR = -9
# Over six times the deviation that noise shows in a band.
_RISE = 0.5
# In blocks: how far a rise and its fall may be from the peak, and so how far sound reaches around one.
_REACH = 5
# Shorter pauses are left to the model, which then hears a clip just as it does in other libraries.
_LEADING_PAUSE = 20
_INNER_PAUSE = 50


class Span(NamedTuple):
    """What to decode of some samples: none of the first `start`, and then those up to `end`."""

    start: int
    end: int


def _around(values: np.ndarray, fill: float) -> np.ndarray:
    """Each block's values with those within reach of it, along a new last axis."""
    padded = np.pad(values, [(_REACH, _REACH), *[(0, 0)] * (values.ndim - 1)], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, 2 * _REACH + 1, axis=0)


def changing_blocks(samples: Samples) -> Bool[np.ndarray, " blocks"]:
    """For each block, whether the level in some band peaks near it."""
    blocks = -(-len(samples) // BLOCK)
    frames = BLOCK // FRAME_STEP
    levels = np.maximum(mel_levels(samples, _BANDS * _BINS_IN_BAND), _FLOOR)
    levels = np.pad(levels, ((frames, (blocks + 1) * frames - len(levels)), (0, 0)), mode="reflect")
    halves = levels[frames // 2 : -frames // 2].reshape(blocks + 1, frames, _BANDS, _BINS_IN_BAND).mean(axis=(1, 3))
    bands = (halves[:-1] + halves[1:]) / 2
    # Beyond the samples' ends, one side of a peak is enough.
    near = _around(bands, np.nan)
    rise = bands - near[..., :_REACH].min(axis=2)
    fall = bands - near[..., _REACH + 1 :].min(axis=2)
    change = np.fmin(rise, fall)
    is_peak = ((change > _RISE) | np.isnan(change) & (np.ptp(bands, axis=0, keepdims=True) > _RISE)).any(axis=1)
    return _around(is_peak, False).any(axis=1)


def span_with_sound(changing: Bool[np.ndarray, " blocks"], length: int, goes_on: bool) -> Span:
    """The first stretch of `length` samples that has no long pause. It is empty if they are steady throughout.

    Args:
        changing: Their `changing_blocks`.
        goes_on: Whether more samples follow, in which speech may start at once.
    """
    if not changing.any():
        skipped = max(length - _REACH * BLOCK, length // 2) if goes_on else length
        return Span(skipped, skipped)
    sounding = np.flatnonzero(changing)
    pauses = np.diff(sounding, append=len(changing)) - 1
    before_pause = sounding[pauses >= _INNER_PAUSE]
    start = int(sounding[0]) * BLOCK if sounding[0] >= _LEADING_PAUSE else 0
    return Span(start, (int(before_pause[0]) + 1) * BLOCK if len(before_pause) else length)


def quietest_late_moment(samples: Samples) -> int:
    """The sample in the last quarter at which a cut is least likely to fall inside a word."""
    start = len(samples) * 3 // 4
    size = min(2 * BLOCK, len(samples) - start - 1)
    energy = np.cumsum(np.square(samples[start:], dtype=np.float64))
    return start + size // 2 + int((energy[size:] - energy[:-size]).argmin())
