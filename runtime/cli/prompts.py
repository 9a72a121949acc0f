"""From an item to the library's input, and from the library's complaint back to the item."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from absl.flags import FlagValues

from ..errors import BadInput
from .items import Item


def prompt_of(item: Item, values: FlagValues) -> Any:
    """The library's input for an item, under --prefix, --chat and --system."""
    is_chat = values.chat or values.system is not None
    if isinstance(item.value, str):
        text = values.prefix + item.value
        if not is_chat:
            return text
        messages = [{"role": "user", "content": text}]
    else:
        if values.prefix:
            raise ValueError(f"{item.place}: --prefix needs inputs that are texts, not token ids or conversations")
        if not is_chat:
            return item.value
        if not any(isinstance(part, dict) for part in item.value):
            flag = "--chat" if values.chat else "--system"
            raise ValueError(f"{item.place}: {flag} needs inputs that are texts or conversations, not token ids")
        messages = item.value
    if values.system is None:
        return messages
    if any(isinstance(message, dict) and message.get("role") == "system" for message in messages):
        raise ValueError(f"{item.place} already has a system message; remove it, or leave out --system")
    return [{"role": "system", "content": values.system}, *messages]


@contextlib.contextmanager
def naming_bad_inputs(place_of: Callable[[int], str]) -> Iterator[None]:
    """Words a `BadInput` for the command line. `place_of(index)` says where that input of the call came from."""
    try:
        yield
    except BadInput as error:
        raise ValueError(error.worded(place_of(error.index), truncate="--truncate")) from error
