"""The lines of a text file, which may be gzipped or be standard input."""

import gzip
import io
import itertools
import os
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from ..text.limits import LONGEST_TEXT

Path = str | os.PathLike[str]
# Bytes that did not decode, or the zeros of UTF-16.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def is_standard_input(path: Path | None) -> bool:
    return path in (None, "-")


def name_of(path: Path | None) -> str:
    return "standard input" if path is None or is_standard_input(path) else os.fspath(path)


def is_same_file(first: Path, second: Path) -> bool:
    if is_standard_input(first) or is_standard_input(second):
        return first == second
    return os.path.samefile(first, second)


def _open_bytes(path: Path | None) -> Any:
    if path is None or is_standard_input(path):
        return open(sys.stdin.fileno(), "rb", closefd=False)
    if os.fspath(path).lower().endswith(".gz"):
        return gzip.open(path)
    return open(path, "rb")


def _read_line(file: io.TextIOWrapper, place: str, longest: int | None) -> str | None:
    """The next line without its end or a byte order mark, or None when there is no more."""
    try:
        line = file.readline(-1 if longest is None else longest + len("\ufeff\n"))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(
            f"{place} is damaged or is not gzip data; copy the file again, or drop .gz ({error})"
        ) from None
    if not line:
        return None
    if _NOT_TEXT.search(line):
        raise UnicodeError
    # Files that were joined have a mark wherever one of them began.
    line = line.removesuffix("\n").removeprefix("\ufeff")
    if longest is not None and len(line) > longest:
        raise ValueError(f"{place} has more than the limit of {longest:,} characters")
    return line


def read_lines(path: Path | None, encoding: str = "utf-8", longest: int | None = LONGEST_TEXT) -> Iterator[str]:
    """A file's lines, one at a time. Only LF, CRLF and CR end one. With no path, or "-", it reads standard input."""
    with _open_bytes(path) as data:
        try:
            file = io.TextIOWrapper(data, encoding, errors="surrogateescape")
        except LookupError:
            raise ValueError(f"--encoding={encoding} is not a text encoding, such as utf-16 or cp1252") from None
        for number in itertools.count(1):
            place = f"{name_of(path)}, line {number}"
            try:
                line = _read_line(file, place, longest)
            except UnicodeError:
                other = "unpack it if it is an archive or a workbook" if number == 1 else "remove any NUL bytes"
                raise ValueError(
                    f"{place} is not {encoding} text; name its encoding with --encoding, or {other}"
                ) from None
            if line is None:
                return
            yield line
