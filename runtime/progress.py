"""The progress bar."""

from collections.abc import Iterable
from typing import TypeVar

import tqdm

_Item = TypeVar("_Item")


def with_progress(finished: Iterable[_Item], total: int | None, shown: bool | None, first: int = 0) -> Iterable[_Item]:
    """With `shown` None, it appears only on a terminal. `first` inputs were finished earlier."""
    hidden = None if shown is None else not shown
    total = None if total is None else first + total
    return tqdm.tqdm(finished, total=total, initial=first, unit="input", leave=False, disable=hidden)
