import io
import sys
import threading

import pytest

from decodax.decoding import notice


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal
        self.flushed = threading.Event()
        self.flush = self.flushed.set


def test_a_terminal_is_told_of_a_long_compile_and_the_word_is_then_erased(monkeypatch):
    monkeypatch.setattr(notice, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", screen := Screen(is_terminal=True))
    with notice.while_compiling():
        assert screen.flushed.wait(100)
    assert screen.getvalue() == "(compiling)" + "\b" * 11 + " " * 11 + "\b" * 11


@pytest.mark.parametrize(("is_terminal", "patience"), [(False, 0), (True, 100)])
def test_a_file_or_a_short_compile_gets_nothing(is_terminal, patience, monkeypatch):
    monkeypatch.setattr(notice, "PATIENCE_SECONDS", patience)
    monkeypatch.setattr(sys, "stderr", screen := Screen(is_terminal))
    with notice.while_compiling():
        screen.flushed.wait(0.05)
    assert not screen.getvalue()
