import numpy as np
import pytest
import speech
from hypothesis import given
from hypothesis import strategies as st

from decodax.runtime.speech import activity

HUM = (0.3 * np.sin(2 * np.pi * 50 * np.arange(30 * speech.RATE) / speech.RATE)).astype(np.float32)
STEADY = {
    "zeros": speech.hiss(30, 0),
    "dither": np.round(speech.hiss(30, 0.5)) / 2**15,
    "hiss": speech.hiss(30),
    "rumble": np.convolve(speech.hiss(30), np.ones(64) / 8, "same").astype(np.float32),
    "hum": HUM + speech.hiss(30, 1e-4),
    "zeros, then hiss": np.concatenate([speech.hiss(15, 0), speech.hiss(15)]),
}


@pytest.mark.parametrize("name", STEADY)
def test_steady_sound_is_told_from_speech_over_it(name):
    assert not activity.changing_blocks(STEADY[name]).any()
    changing = activity.changing_blocks(STEADY[name] + np.pad(speech.babble(4), (20 * speech.RATE, 6 * speech.RATE)))
    assert changing[200:240].all() and not changing[:192].any() and not changing[248:].any()


@given(st.integers(4_000, 40_000), st.sampled_from([1, 0.03, 0.002]))
def test_speech_from_a_syllable_on_and_at_any_volume_is_decoded_whole(length, gain):
    samples = gain * speech.babble(3)[2000 : 2000 + length]
    assert activity.span_with_sound(activity.changing_blocks(samples), length, goes_on=False) == (0, length)


@pytest.mark.parametrize(
    ("runs", "goes_on", "expected"),
    [
        ([19, 100, 49, 132], True, (0, 300)),
        ([20, 280], True, (20, 300)),
        ([0, 100, 50, 150], True, (0, 100)),
        ([0, 250, 50], False, (0, 250)),
        ([300], True, (295, 295)),
        ([300], False, (300, 300)),
    ],
)
def test_a_window_leaves_out_long_pauses_only(runs, goes_on, expected):
    changing = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
    span = activity.span_with_sound(changing, 300 * activity.BLOCK, goes_on)
    assert span == tuple(activity.BLOCK * block for block in expected)


def test_a_cut_falls_in_a_late_pause():
    samples = speech.hiss(30)
    samples[[*range(80_000, 90_000), *range(400_000, 404_000)]] = 0
    assert 400_000 < activity.quietest_late_moment(samples) < 404_000
