"""Lines of text in, and whole lines out."""

import codecs
import contextlib
import itertools
import json
import os
import re
import stat
import sys
from collections.abc import Iterator
from typing import Any

# In characters. Tokenising takes about a second, and 200 MB, for each million.
LONGEST_TEXT = 2 * 10**6
Path = str | os.PathLike[str]


def name_of(path: Path | None) -> str:
    return "standard input" if path in (None, "-") else os.fspath(path)


def read_lines(path: Path | None, encoding: str = "utf-8") -> Iterator[str]:
    """Only LF, CRLF and CR end a line. With no path, or "-", it reads standard input."""
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise ValueError(f"--encoding={encoding} is not a known encoding") from None
    own, number = path not in (None, "-"), 0
    with open(
        path if own and path else sys.stdin.fileno(), encoding=codec, errors="surrogateescape", closefd=own
    ) as file:
        try:
            for number in itertools.count(1):
                if not (line := file.readline(LONGEST_TEXT + 1)):
                    return
                if len(line := line.removesuffix("\n")) > LONGEST_TEXT:
                    raise ValueError(
                        f"{name_of(path)}, line {number} has more than the limit of {LONGEST_TEXT:,} characters"
                    )
                # Bytes that did not decode, or the zeros of UTF-16.
                if re.search("[\0\udc80-\udcff]", line):
                    raise UnicodeError
                yield line
        except UnicodeError:
            raise ValueError(
                f"{name_of(path)}, line {number} is not {encoding} text; name its encoding with --encoding"
            ) from None


def read_items(path: Path | None, encoding: str, field: str | None) -> Iterator[Any]:
    """Each line's text or, from JSON Lines, its `field`. A blank line gives ""."""
    if field is None and name_of(path).lower().endswith((".jsonl", ".ndjson")):
        field = "text"
    for number, line in enumerate(read_lines(path, encoding), 1):
        if field is None or not line.strip():
            yield line if line.strip() else ""
            continue
        try:
            value = json.loads(line)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{name_of(path)}, line {number} is not JSON: {getattr(error, 'msg', error)}") from None
        if not isinstance(value := value.get(field) if isinstance(value, dict) else value, str | list):
            raise ValueError(f"{name_of(path)}, line {number} has no text in the field {field!r}; see --help")
        yield value


def check_output(path: str | None, *inputs: str | None) -> None:
    """Raises unless the file can be written without harming an input. None stands for standard input or output."""
    if path is not None and (os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or ".")):
        raise ValueError(f"--output={path} is not a file in an existing folder")
    for source in inputs:
        with contextlib.suppress(OSError):
            written = os.stat(path or sys.stdout.fileno())
            read = os.stat(sys.stdin.fileno() if source in (None, "-") else source)
            if stat.S_ISREG(written.st_mode) and os.path.samestat(written, read):
                raise ValueError(f"{path or 'standard output'} is also an input; write to another file")


class Output(contextlib.AbstractContextManager["Output"]):
    """A UTF-8 file that is emptied only once there is something to write, and never ends with part of a record."""

    def __init__(self, path: str | None) -> None:
        self._path, self._file, self._size, self.records = path, None, 0, 0

    def _opened(self) -> Any:
        if self._file is None:
            self._file = open(self._path, "wb", buffering=0) if self._path else sys.stdout.buffer  # noqa: SIM115
        return self._file

    def write(self, record: str) -> None:
        data = rest = record.encode(errors="backslashreplace")
        while rest:
            rest = rest[self._opened().write(rest) :]
        self._opened().flush()
        self._size, self.records = self._size + len(data), self.records + 1

    def __exit__(self, kind: Any, *_: Any) -> None:
        if self._path and (self._file or kind is None):
            with self._opened() as file:
                if kind is not None and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    file.truncate(self._size)
