"""The progress bars."""

from collections.abc import Iterable

import tqdm


def _is_hidden(shown: bool | None) -> bool | None:
    return None if shown is None else not shown


def seconds_bar(total: float | None, shown: bool | None) -> tqdm.tqdm:
    """A bar that counts seconds of audio. With `shown` None, it appears only on a terminal."""
    layout = "{l_bar}{bar}| {n_fmt}/{total_fmt} s of audio [{elapsed}<{remaining}]"
    return tqdm.tqdm(total=total and round(total), bar_format=layout, leave=False, disable=_is_hidden(shown))


def with_progress[Item](
    finished: Iterable[Item], total: int | None, shown: bool | None, first: int = 0
) -> Iterable[Item]:
    """With `shown` None, it appears only on a terminal. `first` inputs were finished earlier."""
    total = None if total is None else first + total
    return tqdm.tqdm(finished, total=total, initial=first, unit="input", leave=False, disable=_is_hidden(shown))
