"""A search's lists of tokens and stop strings as padded tables, so that other lists compile nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import struct

from ...configs.search import Search, as_tuple
from ..vocabulary import Vocabulary
from .stops import stop_table

# The fields of `Search` that the tables stand for.
FIELDS = (
    *("bad_words_ids", "stop_sequences", "stop_strings", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id"),
)


class TokenLists(struct.PyTreeNode):
    """Each table is None if its list is empty. A list is filled up with its first entry, which changes nothing.

    Attributes:
        bad_words: [words, tokens], with -1 before a shorter word. `stop_sequences` is alike.
        stop_strings: See `stop_table`.
        suppressed: Token ids, like the rest.
    """

    bad_words: Any
    stop_sequences: Any
    stop_strings: Any
    suppressed: Any
    suppressed_first: Any
    forced_first: Any
    forced_last: Any


def _size_for(count: int, least: int) -> int:
    return max(least, 1 << (count - 1).bit_length())


def _filled(entries: Sequence[Any], least: int) -> np.ndarray | None:
    if not entries:
        return None
    spare = _size_for(len(entries), least) - len(entries)
    return np.array([*entries, *[entries[0]] * spare], np.int32)


def _words(words: Sequence[tuple[int, ...]] | None, least: int) -> np.ndarray | None:
    if not words:
        return None
    width = _size_for(max(map(len, words)), 8)
    return _filled([(-1,) * (width - len(word)) + word for word in words], least)


def token_lists(search: Search, vocabulary: Vocabulary | None) -> TokenLists:
    """The tables of a config. Only stop strings need the vocabulary."""
    strings = None
    if search.stop_strings:
        if vocabulary is None:
            raise ValueError("stop_strings needs a tokenizer; pass one, or give token ids as stop_sequences")
        strings = stop_table(as_tuple(search.stop_strings), vocabulary)
    return TokenLists(
        bad_words=_words(search.bad_words_ids, 32),
        # Beam search tries each of these against the whole vocabulary.
        stop_sequences=_words(search.stop_sequences, 4),
        stop_strings=strings,
        suppressed=_filled(as_tuple(search.suppress_tokens), 32),
        suppressed_first=_filled(as_tuple(search.begin_suppress_tokens), 32),
        forced_first=_filled(as_tuple(search.forced_bos_token_id), 1),
        forced_last=_filled(as_tuple(search.forced_eos_token_id), 4),
    )
