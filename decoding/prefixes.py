"""Ragged token lists as one padded array."""

import numbers
from collections.abc import Iterable
from typing import Any

import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int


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


def last_tokens(prefix: Int[Array, "batch width"], lengths: Int[Array, " batch"]) -> Int[Array, " batch"]:
    """Each row's last token. A row that has none gets -1, which no vocabulary has, and which ends it."""
    batch, width = prefix.shape
    return jnp.where((lengths > 0) & (lengths <= width), prefix[jnp.arange(batch), lengths - 1], -1)


def is_traced(*values: Any) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def checked_prefix(prefix: Any, lengths: Any) -> tuple[Array, Array, list[list[int]]]:
    """Both as int32 and, where they are concrete, the real tokens of each row."""
    prefix = prefix if is_traced(prefix) else np.asarray(prefix)
    if prefix.ndim != 2 or not prefix.size or prefix.dtype.kind not in "iu":
        raise ValueError(f"prefix must be integers [batch, width], not empty, got {prefix.dtype}{list(prefix.shape)}")
    batch, width = prefix.shape
    lengths = np.full(batch, width) if lengths is None else lengths
    lengths = lengths if is_traced(lengths) else np.asarray(lengths)
    if lengths.shape != (batch,) or lengths.dtype.kind not in "iu":
        raise ValueError(f"lengths must be {batch} integers, one a row, got {lengths.dtype}{list(lengths.shape)}")
    rows = []
    for index, length in enumerate([] if is_traced(prefix, lengths) else lengths):
        if not 1 <= length <= width:
            raise ValueError(f"input {index} has length {length}, but needs 1 to {width} tokens; give it a start token")
        rows.append(token_list(prefix[index, :length], f"input {index}"))
    return jnp.asarray(prefix).astype(jnp.int32), jnp.asarray(lengths).astype(jnp.int32), rows
