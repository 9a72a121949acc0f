"""Ragged token lists as one padded array."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Int


def token_list(tokens: Any, name: str, vocab_size: int = 2**31) -> list[int]:
    """Checks ids on the host, because XLA would clamp a bad one into a plausible answer."""
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not isinstance(tokens, list | tuple | range):
        raise ValueError(f"{name} must be a list of token ids, got {tokens!r:.60}")
    for token in tokens:
        if isinstance(token, bool) or not isinstance(token, numbers.Integral) or not 0 <= int(token) < vocab_size:
            raise ValueError(f"{name} holds {token!r:.60}, but token ids are integers from 0 to {vocab_size - 1}")
    return [int(token) for token in tokens]


def pad_prefixes(
    prefixes: Iterable[Any], *, width: int | None = None, pad_id: int = 0
) -> tuple[Int[np.ndarray, "batch width"], Int[np.ndarray, " batch"]]:
    """Pads on the right, to the longest row by default. The lengths, not `pad_id`, say what is padding.

    >>> pad_prefixes([[5, 6], [7, 8, 9]])[1]
    array([2, 3], dtype=int32)
    """
    rows = [token_list(prefix, f"input {index}") for index, prefix in enumerate(prefixes)]
    lengths = np.array([len(row) for row in rows], np.int32)
    width = int(lengths.max(initial=0)) if width is None else width
    padded = np.full((len(rows), width), pad_id, np.int32)
    for index, row in enumerate(rows):
        if len(row) > width:
            raise ValueError(f"input {index} has {len(row)} tokens, more than width={width}")
        padded[index, : len(row)] = row
    return padded, lengths
