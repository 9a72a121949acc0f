"""Where the answers go: a file or standard output, a whole record at a time."""

import contextlib
import os
import stat
import sys
from typing import Any

from .resume import Progress
from .terminal import safe_for
from .text_files import is_standard_input


def _would_overwrite(path: str | None, source: str | None) -> bool:
    try:
        written = os.stat(path or sys.stdout.fileno())
        read = os.stat(sys.stdin.fileno() if source is None or is_standard_input(source) else source)
    except OSError:
        return False
    return stat.S_ISREG(written.st_mode) and os.path.samestat(written, read)


def check_output(path: str | None, *inputs: str | None) -> None:
    """Raises unless the file can be written without harming an input. None stands for standard input or output."""
    if path is not None and (os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or ".")):
        raise ValueError(f"--output={path} is not a file in an existing folder")
    if any(_would_overwrite(path, source) for source in inputs):
        raise ValueError(f"{path or 'standard output'} is also an input; write to another file")
    if path is not None and path.lower().endswith(".gz"):
        raise ValueError(f"--output={path} would not be compressed; drop .gz, and run gzip on the file afterwards")


class Output(contextlib.AbstractContextManager["Output"]):
    """A UTF-8 file that is emptied only once there is something to write, and never ends with part of a record.

    With no path, it is standard output. `records` counts those that were written whole, and those of an earlier
    run that are `kept`.
    """

    def __init__(self, path: str | None, kept: Progress | None = None) -> None:
        kept = kept or Progress()
        self.records = kept.records
        self._path = path
        self._file: Any = None
        self._size = kept.size

    def _opened(self) -> Any:
        if self._file is None:
            mode = "ab" if self._size else "wb"
            self._file = open(self._path, mode, buffering=0) if self._path else sys.stdout.buffer  # noqa: SIM115
            if self._size:
                self._file.truncate(self._size)
        return self._file

    def write(self, record: str) -> None:
        file = self._opened()
        data = safe_for(file, record).encode(errors="backslashreplace")
        written = 0
        while written < len(data):
            written += file.write(data[written:])
        file.flush()
        self._size += len(data)
        self.records += 1

    def __exit__(self, error_type: Any, *_: Any) -> None:
        failed = error_type is not None
        if not self._path or (failed and self._file is None):
            return
        with self._opened() as file:
            if failed and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                file.truncate(self._size)
