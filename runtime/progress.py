"""The progress bar."""

from collections.abc import Iterable

import tqdm


def with_progress[Item](
    finished: Iterable[Item], total: int | None, shown: bool | None, first: int = 0
) -> Iterable[Item]:
    """With `shown` None, it appears only on a terminal. `first` inputs were finished earlier."""
    hidden = None if shown is None else not shown
    total = None if total is None else first + total
    return tqdm.tqdm(finished, total=total, initial=first, unit="input", leave=False, disable=hidden)
