"""Whisper's log-mel spectrogram."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Float

from ...configs.speech import FRAME_LENGTH, FRAME_STEP, SAMPLE_RATE
from .audio import BadAudio, Samples, checked_samples

_QUIETEST = 1e-10
# In powers of ten.
_DYNAMIC_RANGE = 8
# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HERTZ = 1000
_KNEE_MELS = 15
_LOG_STEP = np.log(6.4) / 27
_HANN = np.hanning(FRAME_LENGTH + 1)[:-1]


@functools.cache
def _filters(count: int) -> Float[np.ndarray, "frequencies bins"]:
    """Triangles of equal area, evenly spaced in mels from 0 to half the sample rate."""
    highest = _KNEE_MELS + np.log(SAMPLE_RATE / 2 / _KNEE_HERTZ) / _LOG_STEP
    mels = np.linspace(0, highest, count + 2)
    corners = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp(_LOG_STEP * (mels - _KNEE_MELS)))
    frequencies = np.fft.rfftfreq(FRAME_LENGTH, 1 / SAMPLE_RATE)
    triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
    heights = [np.interp(frequencies, three, [0, 2 / (three[2] - three[0]), 0]) for three in triangles]
    return np.stack(heights, axis=1).astype(np.float32)


def mel_levels(samples: Samples, bins: int) -> Float[np.ndarray, "frames bins"]:
    """The base-10 logarithm of each mel bin's power, in frames that are centred on every `FRAME_STEP`th sample."""
    mirrored = np.pad(samples, FRAME_LENGTH // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(mirrored, FRAME_LENGTH)[:-1:FRAME_STEP]
    power = np.abs(np.fft.rfft(frames * _HANN)).astype(np.float32) ** 2
    return np.log10(np.maximum(power @ _filters(bins), _QUIETEST))


def log_mel(samples: Any, num_mel_bins: int = 80, frames: int = 3000) -> Float[np.ndarray, "frames bins"]:
    """The features of one window, as Whisper's encoder takes them. They are the transpose of transformers'.

    Args:
        samples: Mono at 16 kHz: int16, or floats between -1 and 1. Silence is added to fill the window.
        num_mel_bins: That of the encoder's config: 128 for large-v3 and turbo.
        frames: Its `max_frames`. There are 100 in a second.

    >>> log_mel(np.zeros(16_000, np.float32)).shape
    (3000, 80)
    """
    try:
        samples = checked_samples(samples)
    except BadAudio as error:
        raise ValueError(f"the audio {error}") from None
    size = frames * FRAME_STEP
    if len(samples) > size:
        raise ValueError(
            f"the audio lasts {len(samples) / SAMPLE_RATE:g} s, and a window {size / SAMPLE_RATE:g} s; "
            "cut it, or use transcribe"
        )
    # Frames that hold nothing but the added silence need no transform.
    heard = mel_levels(np.pad(samples, (0, min(FRAME_LENGTH, size - len(samples)))), num_mel_bins)
    levels = np.pad(heard, ((0, frames - len(heard)), (0, 0)), constant_values=np.log10(_QUIETEST))
    return np.maximum(levels, levels.max() - _DYNAMIC_RANGE) / 4 + 1
