import json

import pytest
import speech

import decodax
from decodax.runtime.cli import main, subtitles, transcribe

SEGMENTS = [
    decodax.Segment(start=0.0, end=59.9996, text="One", tokens=[]),
    decodax.Segment(start=3661.5, end=3662.02, text="a\n\n<b> & --> {c}", tokens=[]),
]
FLAGS = ["--language=de", "--option=retry_temperatures=[]", "--option=no_speech_threshold=none"]


def test_subtitles_keep_text_as_text():
    assert subtitles.vtt(SEGMENTS) == (
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\nOne\n\n"
        "01:01:01.500 --> 01:01:02.020\na &lt;b&gt; &amp; --&gt; {c}\n\n"
    )
    written = subtitles.srt(SEGMENTS)
    assert written.replace("\u2060", "") == (
        "1\n00:00:00,000 --> 00:01:00,000\nOne\n\n2\n01:01:01,500 --> 01:01:02,020\na <b> & --> {c}\n\n"
    )
    assert written.count("-->") == 2 and "<b>" not in written and "{c" not in written


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transcribe, "load_generator", lambda model, values: speech.generator())
    speech.write("a.wav", speech.babble(1.5)[None], "pcm_f32le")
    (tmp_path / "bad.mp3").touch()
    (tmp_path / "out").mkdir()
    return tmp_path


def expected(**options):
    [transcript] = speech.generator().transcribe("a.wav", language="de", **speech.UNCHECKED, **options)
    assert transcript.text
    return transcript


def test_a_bad_file_gets_one_line_and_the_others_finish(files, capsys):
    assert main.run(["transcribe", "model", "bad.mp3", "a.wav", *FLAGS]) == 1
    printed = capsys.readouterr()
    assert printed.out == f"\n{expected().text}\n"
    assert [line for line in printed.err.splitlines() if "bad" in line] == ["decodax: bad.mp3 is empty"]


def test_json_lines_hold_segments_silences_and_errors(files):
    main.run(["transcribe", "model", "a.wav", "bad.mp3", "--format=jsonl", "--output=all.jsonl", *FLAGS])
    good, bad = map(json.loads, (files / "all.jsonl").read_text().splitlines())
    assert good["segments"] == [vars(segment) for segment in expected().segments]
    assert (good["input"], good["language"], good["duration"], good["silences"]) == ("a.wav", "de", 1.5, [])
    assert "error" not in good and bad["error"] == "bad.mp3 is empty"


def test_a_folder_gets_timed_subtitles_for_each_file_that_was_read(files):
    main.run(["transcribe", "model", "a.wav", "bad.mp3", "--format=srt", "--output=out", *FLAGS])
    assert [path.name for path in (files / "out").iterdir()] == ["a.srt"]
    assert (files / "out/a.srt").read_text() == subtitles.srt(expected(timestamps=True).segments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["transcribe", "model"], "usage"),
        (["transcribe", "model", "a.wav", "bad.mp3", "--format=vtt"], "name an existing folder"),
        (["transcribe", "model", "a.wav", "x/A.mp3", "--output=out"], "2 recordings would be written to a.txt"),
        (["transcribe", "model", "a.wav", "--output=a.wav"], "is also an input"),
        (["transcribe", "model", "a.wav", "--chat"], "does not take --chat"),
        (["transcribe", "model", "a.wav", "--num_return_sequences=2"], "add --format=jsonl"),
        (["generate", "model", "text", "--format=srt"], "does not write subtitles"),
        (["generate", "model", "text", "--language=en"], "does not take --language"),
    ],
)
def test_a_mistake_is_named(files, capsys, arguments, message):
    assert main.run(arguments) == 2
    assert message in capsys.readouterr().err
