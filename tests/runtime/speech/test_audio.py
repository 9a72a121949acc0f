import os
import threading
import tracemalloc

import numpy as np
import pytest
import speech
from hypothesis import given
from hypothesis import strategies as st

from decodax.runtime.speech.audio import AudioReader, BadAudio, expected_seconds

SOUND = speech.babble(3)


def read(item):
    with AudioReader(item) as reader:
        samples = reader.read(0, 10**9)
        assert not len(reader.read(len(samples), 1))
        return samples


@pytest.mark.parametrize(
    ("name", "codec", "rate", "gains", "error"),
    [
        ("a.wav", "pcm_s16le", 16_000, [1], 1e-3),
        ("a.wav", "pcm_u8", 8_000, [1], 0.15),
        ("a.wav", "pcm_s24le", 96_000, [0, 0, 0, 3, 3, 0], 1e-3),
        ("a.wav", "pcm_f32le", 22_050, [1.5, 0.5], 1e-3),
        ("http:ü a.flac", "flac", 44_100, [2, 0], 1e-3),
        ("a.mp3", "libmp3lame", 48_000, [1, 1], 0.15),
        ("a.m4a", "aac", 48_000, [1, 1], 0.15),
        ("a.ogg", "libopus", 48_000, [1], 0.15),
        ("a.mp4", "aac", 44_100, [1], 0.15),
    ],
)
def test_any_format_rate_and_layout_gives_the_same_samples(name, codec, rate, gains, error, tmp_path):
    channels = np.outer(gains, speech.babble(3, rate=rate)) / 2
    path = speech.write(tmp_path / name, channels, codec, rate, video=name.endswith(".mp4"))
    found = 2 * read(path)
    assert 0 <= len(found) - len(SOUND) < 0.03 * speech.RATE
    assert np.linalg.norm(found[: len(SOUND)] - SOUND) < error * np.linalg.norm(SOUND)
    assert expected_seconds(path) == pytest.approx(3, abs=0.1)


def test_a_videos_late_sound_keeps_its_place(tmp_path):
    found = read(speech.write(tmp_path / "a.mkv", SOUND[None], "pcm_f32le", video=True, delay=2))
    np.testing.assert_array_equal(found, np.pad(SOUND, (2 * speech.RATE, 0)))


def test_a_pipe_is_read_once(tmp_path):
    data = speech.write(tmp_path / "a.wav", SOUND[None], "pcm_f32le").read_bytes()
    os.mkfifo(tmp_path / "pipe")
    assert expected_seconds(tmp_path / "pipe") is None
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=(data,), daemon=True).start()
    np.testing.assert_array_equal(read(tmp_path / "pipe"), SOUND)


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s16le"), ("a.flac", "flac"), ("a.m4a", "aac")])
def test_half_a_file_is_not_taken_for_a_whole_one(name, codec, tmp_path):
    path = speech.write(tmp_path / name, speech.babble(10)[None], codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(BadAudio, match=r"damaged|cut off"):
        read(path)


def test_what_comes_before_the_damage_is_read(tmp_path):
    path = speech.write(tmp_path / "a.wav", SOUND[None], "pcm_f32le")
    path.write_bytes(path.read_bytes()[: -4 * speech.RATE])
    with AudioReader(path) as reader:
        np.testing.assert_array_equal(reader.read(0, 10**9), SOUND[: -speech.RATE])
        with pytest.raises(BadAudio, match=r"cut off after 2\.0 of its 3\.0 seconds"):
            reader.read(2 * speech.RATE, 10**9)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_file_that_was_written_to_a_pipe_is_whole(size, tmp_path):
    data = bytearray(speech.write(tmp_path / "a.wav", SOUND[None], "pcm_f32le").read_bytes())
    for place in (4, data.index(b"data") + 4):
        data[place : place + 4] = size.to_bytes(4, "little")
    (tmp_path / "a.wav").write_bytes(data)
    np.testing.assert_array_equal(read(tmp_path / "a.wav"), SOUND)


def test_joined_mp3_files_of_other_rates_and_with_junk_after_them_are_read_to_the_end(tmp_path):
    first = speech.write(tmp_path / "a.mp3", SOUND[None], "libmp3lame").read_bytes()
    second = speech.write(tmp_path / "b.mp3", np.tile(speech.babble(2, rate=48_000), (2, 1)), "libmp3lame", 48_000)
    (tmp_path / "both.mp3").write_bytes(first + second.read_bytes() + bytes(5000))
    assert len(read(tmp_path / "both.mp3")) / speech.RATE == pytest.approx(5, abs=0.3)


def test_channels_of_opposite_sign_do_not_cancel(tmp_path):
    np.testing.assert_array_equal(read(speech.write(tmp_path / "a.wav", np.stack([SOUND, -SOUND]), "pcm_f32le")), SOUND)


def test_a_file_without_sound_says_why(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.mp3").write_text("not audio\n" * 50)
    (tmp_path / "list.txt").write_text("ffconcat version 1.0\nfile a.wav\n")
    whole = speech.write(tmp_path / "a.wav", SOUND[None], "pcm_s16le").read_bytes()
    (tmp_path / "header.wav").write_bytes(whole[: whole.index(b"data") + 4] + bytes(4))
    causes = {
        "empty.wav": "is empty",
        "text.mp3": "is not audio",
        "list.txt": "is not audio",
        "header.wav": "has no samples",
        "missing.wav": "No such file",
        ".": "Is a directory",
    }
    for name, cause in causes.items():
        with pytest.raises(BadAudio, match=cause):
            read(tmp_path / name)


def test_int16_is_scaled():
    assert read(np.array([-32768, 16384], np.int16)).tolist() == [-1, 0.5]


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (np.ones(9, np.int32), "int32, whose full scale"),
        (np.ones(9, np.uint8), "uint8, whose full scale"),
        (np.full(9, -3000.0), "a sample of 3000"),
        (np.array([0, np.nan]), "a sample of nan"),
        (np.zeros((2, 9)), "one axis"),
        (np.zeros(0), "is empty"),
        (44_100, "must be a path"),
    ],
)
def test_an_array_that_could_be_misread_is_refused(samples, cause):
    with pytest.raises(BadAudio, match=cause):
        read(samples)


@given(st.lists(st.integers(0, 9000), max_size=8))
def test_windows_of_a_file_are_slices_of_the_whole(tmp_path_factory, steps):
    path = speech.write(tmp_path_factory.mktemp("audio") / "a.wav", SOUND[None], "pcm_f32le")
    with AudioReader(path) as reader:
        for start in np.cumsum([0, *steps]).clip(max=len(SOUND)):
            np.testing.assert_array_equal(reader.read(start, 9000), SOUND[start : start + 9000])


def test_only_a_window_of_a_file_is_held(tmp_path):
    path = speech.write(tmp_path / "a.wav", np.tile(SOUND, 40)[None], "pcm_f32le")
    tracemalloc.start()
    with AudioReader(path) as reader:
        assert all(len(reader.read(second * speech.RATE, speech.RATE)) for second in range(120))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 10
