"""Text for a terminal, which would obey the control characters in a model's output or in a file."""

import sys
from typing import IO, Any

_CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
# JSON's spelling, so that a JSON line keeps its meaning.
_ESCAPES = {code: f"\\u{code:04x}" for code in _CONTROLS if chr(code) not in "\n\t"}


def safe_for(file: IO[Any], text: str) -> str:
    """The text with its control characters escaped if `file` is a terminal, and otherwise as it is."""
    return text.translate(_ESCAPES) if file.isatty() else text


def tell(message: str) -> None:
    """Prints a message as one line of standard error."""
    line = message.replace("\n", " ")
    print(safe_for(sys.stderr, f"decodax: {line}"), file=sys.stderr)
