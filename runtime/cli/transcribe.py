"""`decodax transcribe`: writes the text of audio files."""

import collections
import contextlib
import dataclasses
import os
import pathlib
import sys
from typing import Any

from absl.flags import FlagValues

from ...configs.extras import require
from . import subtitles
from .loading import load_generator
from .options import check_encoding_has_a_file, constraint_files, search_options
from .output import Output, check_output
from .printing import json_line, one_line, plain, report
from .terminal import tell

_SUFFIXES = {"text": ".txt", "jsonl": ".jsonl", "srt": ".srt", "vtt": ".vtt"}
_SUBTITLES = {"srt": subtitles.srt, "vtt": subtitles.vtt}
# Options whose results only the windows of a JSON line can show.
_SHOWN_BY_WINDOW = ("num_return_sequences", "return_live", "output_metrics", "output_attentions")


def _own_files(paths: list[str], values: FlagValues) -> list[str] | None:
    """Each recording's file, if --output is a folder."""
    if not os.path.isdir(values.output or ""):
        if values.format in _SUBTITLES and len(paths) > 1:
            raise ValueError("subtitles take a file for each recording; name an existing folder with --output")
        return None
    names = [pathlib.Path(path).stem + _SUFFIXES[values.format] for path in paths]
    # Many file systems ignore case.
    [(name, count)] = collections.Counter(name.casefold() for name in names).most_common(1)
    if count > 1:
        raise ValueError(f"{count} recordings would be written to {name}; rename them, or transcribe them apart")
    return [os.path.join(values.output, name) for name in names]


def _options(values: FlagValues) -> dict[str, Any]:
    options = search_options(values)
    del options["decoder_prefix"]
    if values.format != "jsonl" and (options.get("num_return_sequences") or 1) != 1:
        raise ValueError(f"{values.format} output cannot show num_return_sequences; add --format=jsonl")
    if values.format in _SUBTITLES and "constraint" not in options:
        options.setdefault("timestamps", True)
    return options


def _record(path: str, transcript: Any, form: str, options: dict[str, Any]) -> str:
    if form in _SUBTITLES:
        return _SUBTITLES[form](transcript.segments)
    if form == "text":
        return one_line(transcript.text)
    shows_windows = any(options.get(name) for name in _SHOWN_BY_WINDOW)
    shown = transcript if shows_windows else dataclasses.replace(transcript, windows=None)
    derived = {"silences": transcript.silences, "finish_reason": transcript.finish_reason}
    return json_line({"input": path, "language": None, **plain(shown), **derived})


def transcribe(model: str, paths: list[str], values: FlagValues) -> int:
    if not paths:
        raise ValueError("usage: decodax transcribe MODEL FILE... [--format=text|jsonl|srt|vtt] [--output=PATH]")
    paths = ["/dev/stdin" if path == "-" else path for path in paths]
    check_encoding_has_a_file(values)
    own_files = _own_files(paths, values)
    shared_file = None if values.output == "-" else values.output
    targets = own_files or [shared_file] * len(paths)
    for path, target in zip(paths, targets, strict=True):
        check_output(target, path, *constraint_files(values))
    options = _options(values)
    require("audio", "av")
    generator = load_generator(model, values)
    import tqdm  # Not before there is work, so that --help stays quick.

    transcripts = generator.transcribe_each(paths, slots=values.slots, strict=False, **options)
    reasons: collections.Counter[str] = collections.Counter()
    # The file of one recording is left as it was if that fails. Lines for several stay aligned with them.
    has_own_file = own_files is not None or len(paths) == 1
    with contextlib.ExitStack() as stack:
        shared = None if has_own_file else stack.enter_context(Output(shared_file))
        for path, target, transcript in zip(paths, targets, transcripts, strict=True):
            reasons["unread" if transcript.error else transcript.finish_reason] += 1
            with tqdm.tqdm.external_write_mode(sys.stderr):
                if transcript.error:
                    tell(transcript.error)
                elif not transcript.segments:
                    tell(f"no speech was found in {path}")
                if shared is not None:
                    shared.write(_record(path, transcript, values.format, options))
                elif transcript.segments or not transcript.error:
                    with Output(target) as own:
                        own.write(_record(path, transcript, values.format, options))
    return max(report(reasons), int(reasons["unread"] > 0))
