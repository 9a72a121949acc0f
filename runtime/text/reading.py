"""Reads inputs on a thread of its own, so that one which is slow to come holds up no answer."""

import collections
import contextlib
import contextvars
import threading
from collections.abc import Iterable, Sized

from .batches import Input

# At most this many inputs are read but not answered, or fewer if they are long.
READ_AHEAD = 256
_READ_AHEAD_CHARACTERS = 2**20
# An input that follows within this many seconds joins those before it.
_PAUSE = 0.02


def _size(given: Input) -> int:
    return len(given.item) if isinstance(given.item, Sized) else 0


class Reader(contextlib.AbstractContextManager["Reader"]):
    """Reads ahead of `take`, and no further ahead of `answered` than the limits. Leaving its context stops it."""

    def __init__(self, inputs: Iterable[Input]) -> None:
        self._changed = threading.Condition()
        self._read: list[Input] = []
        self._sizes: collections.deque[int] = collections.deque()
        self._stopped = False
        self._ended = False
        self.error: BaseException | None = None
        # A daemon, since nothing can interrupt a read from a pipe.
        threading.Thread(target=contextvars.copy_context().run, args=(self._read_all, inputs), daemon=True).start()

    @property
    def is_exhausted(self) -> bool:
        """Whether every input was taken. If reading failed, `error` says why."""
        with self._changed:
            return self._ended and not self._read

    def _is_full(self) -> bool:
        return len(self._sizes) >= READ_AHEAD or sum(self._sizes) > _READ_AHEAD_CHARACTERS

    def _read_all(self, inputs: Iterable[Input]) -> None:
        try:
            for given in inputs:
                with self._changed:
                    self._read.append(given)
                    self._sizes.append(_size(given))
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._stopped or not self._is_full())
                    if self._stopped:
                        return
        except BaseException as error:
            self.error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def take(self, wait: bool) -> list[Input]:
        """The inputs that have come. With `wait`, at least one if there is any more, and those that follow at once."""
        with self._changed:
            if wait:
                self._changed.wait_for(lambda: self._read or self._ended)
                self._changed.wait_for(lambda: self._ended or self._is_full(), _PAUSE)
            taken = self._read
            self._read = []
            return taken

    def answered(self) -> None:
        """Makes room for another input, in place of the oldest."""
        with self._changed:
            self._sizes.popleft()
            self._changed.notify_all()

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
