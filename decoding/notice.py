"""Tells someone at a terminal why nothing seems to happen."""

import contextlib
import sys
import threading
from collections.abc import Iterator

PATIENCE_SECONDS = 1.0
_WORDS = "(compiling)"


@contextlib.contextmanager
def while_compiling() -> Iterator[None]:
    """If the block lasts over a second, a terminal shows a word at its cursor until the block ends."""
    terminal = sys.stderr
    if terminal is None or not terminal.isatty():
        yield
        return
    shown = threading.Event()

    def show() -> None:
        shown.set()
        print(_WORDS, end="\b" * len(_WORDS), file=terminal, flush=True)

    timer = threading.Timer(PATIENCE_SECONDS, show)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if shown.is_set():
            print(" " * len(_WORDS), end="\b" * len(_WORDS), file=terminal, flush=True)
