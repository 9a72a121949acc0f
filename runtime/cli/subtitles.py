"""A transcript as SRT or WebVTT."""

import html
from collections.abc import Sequence
from typing import Any


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"


def _cue(segment: Any, text: str, decimal_mark: str) -> str:
    # A blank line would end the cue.
    line = " ".join(text.split())
    return f"{_clock(segment.start, decimal_mark)} --> {_clock(segment.end, decimal_mark)}\n{line}\n\n"


def srt(segments: Sequence[Any]) -> str:
    """SRT has no escapes, so an invisible word joiner keeps text from being read as a tag or a time."""
    plain = str.maketrans({"<": "<\u2060", "{": "{\u2060", ">": "\u2060>"})
    cues = [_cue(segment, segment.text.translate(plain), ",") for segment in segments]
    return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))


def vtt(segments: Sequence[Any]) -> str:
    cues = [_cue(segment, html.escape(segment.text, quote=False), ".") for segment in segments]
    return "WEBVTT\n\n" + "".join(cues)
