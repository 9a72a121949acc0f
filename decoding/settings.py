"""Each row's numbers. They are arrays, so changing them compiles nothing."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Float, Int, UInt32

from .prefixes import is_traced

UNLIMITED = 2**30


def as_count(value: int | None, unset: int = 0) -> np.int32:
    """A config's integer as a setting. Nothing can reach `UNLIMITED`, so all beyond it mean the same."""
    return np.int32(unset if value is None else min(value, UNLIMITED))


def as_number(value: float | None, unset: float = 0) -> np.float32:
    """A config's float as a setting."""
    return np.float32(unset if value is None else value)


class Settings(struct.PyTreeNode):
    """The numbers of each input's config.

    Attributes:
        eos_token_ids: Padded with -1, as `biases` is with 0.
        strategy: The strategy's own numbers.
        constraint: Which of the plan's constraints the row has.
        key: Folded with `key_index`, the source of the row's randomness.
    """

    max_new_tokens: Int[Array, " rows"]
    max_length: Int[Array, " rows"]
    min_new_tokens: Int[Array, " rows"]
    min_length: Int[Array, " rows"]
    pad_token_id: Int[Array, " rows"]
    eos_token_ids: Int[Array, "rows ids"]
    bias_token_ids: Int[Array, "rows biases"]
    biases: Float[Array, "rows biases"]
    repetition_penalty: Float[Array, " rows"]
    presence_penalty: Float[Array, " rows"]
    frequency_penalty: Float[Array, " rows"]
    strategy: Any = None
    constraint: Any = None
    key: UInt32[Array, "rows 2"] | None = None
    key_index: Int[Array, " rows"] | None = None

    def limit(self, prefix_lengths: Int[ArrayLike, " rows"]) -> Any:
        """The most tokens that the caller wants for each row."""
        # NumPy arrays stay on the host.
        return (self.max_length - prefix_lengths).clip(max=self.max_new_tokens)

    def with_key(self, key: Any, first: int = 0) -> "Settings":
        """Takes a JAX key for each row, or one from which each derives its own by its index, counted from `first`."""
        rows = len(self.max_length)
        data = key_data(key, rows)
        index = np.arange(first, first + rows, dtype=np.int32) if data.ndim == 1 else np.zeros(rows, np.int32)
        return self.replace(key=(jnp if is_traced(data) else np).broadcast_to(data, (rows, 2)), key_index=index)


def key_data(key: Any, rows: int) -> Any:
    """The bits of one key [2], or of one for each row [rows, 2]."""
    keys = key
    try:
        keys = jnp.stack(key) if isinstance(key, list | tuple) else key
        data: Any = keys if isinstance(keys, np.ndarray) and keys.dtype == np.uint32 else jax.random.key_data(keys)
    except (TypeError, ValueError):
        data = np.zeros(())
    if not data.ndim or data.shape[:-1] not in ((), (rows,)):
        raise ValueError(f"key must be one JAX key, or one for each of the {rows} inputs, got {key!r:.60}")
    if data.shape[-1] == 2:
        return data
    # A key of another generator seeds ours.
    bits = functools.partial(jax.random.bits, shape=(2,), dtype=jnp.uint32)
    return bits(keys) if data.ndim == 1 else jax.lax.map(bits, keys)
