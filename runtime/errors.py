"""Errors about one input. They carry their facts, so that each caller can name the input in its own terms."""

import contextlib
from collections.abc import Iterator


class TooLong(ValueError):
    """An input exceeds the model's positions, and truncating would mend that."""


class BadInput(ValueError):
    """One input cannot be used.

    Attributes:
        index: The input's place among all those of its call.
        problem: What follows the input's name in the message, such as "is empty".
        part: The part of the input that is meant, such as "the decoder prefix". Empty for the input itself.
        can_truncate: Whether truncating is a way out.
    """

    def __init__(self, index: int, problem: str, part: str = "", can_truncate: bool = False) -> None:
        super().__init__(index, problem, part, can_truncate)
        self.index = index
        self.problem = problem
        self.part = part
        self.can_truncate = can_truncate

    def worded(self, name: str, truncate: str = "truncate=True") -> str:
        """The message, with the caller's name for the input and its spelling of the truncation option."""
        subject = f"{self.part} of {name}" if self.part else name
        way_out = f" or pass {truncate}" if self.can_truncate else ""
        return f"{subject} {self.problem}{way_out}"

    def __str__(self) -> str:
        return self.worded(f"input {self.index}")


@contextlib.contextmanager
def about_input(index: int, part: str = "") -> Iterator[None]:
    """Turns a ValueError whose message has no subject ("is empty") into a `BadInput`."""
    try:
        yield
    except BadInput:
        raise
    except ValueError as error:
        raise BadInput(index, str(error).strip(), part, isinstance(error, TooLong)) from error.__cause__
