"""Each row's numbers. They are arrays, so changing them compiles nothing."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Float, Int, UInt32

from .prefixes import is_traced


class Filters(struct.PyTreeNode):
    temperature: Float[Array, " rows"]
    top_k: Int[Array, " rows"]
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]


class Thresholds(struct.PyTreeNode):
    """`EntropySampling`'s own fields. No clarifying token is -1."""

    low_entropy: Float[Array, " rows"]
    high_entropy: Float[Array, " rows"]
    low_varentropy: Float[Array, " rows"]
    high_varentropy: Float[Array, " rows"]
    entropy_gain: Float[Array, " rows"]
    clarify_token_id: Int[Array, " rows"]


class Settings(struct.PyTreeNode):
    """`eos_token_ids` is padded with -1, and `biases` with 0. A row's randomness is `key` folded with `key_index`."""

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
    length_penalty: Float[Array, " rows"]
    diversity_penalty: Float[Array, " rows"]
    constraint_start: Int[Array, " rows"] | None = None
    filters: Filters | None = None
    thresholds: Thresholds | None = None
    key: UInt32[Array, "rows 2"] | None = None
    key_index: Int[Array, " rows"] | None = None

    def limit(self, prefix_lengths: Int[ArrayLike, " rows"]) -> Int[Array, " rows"]:
        """The most tokens that the caller wants for each row."""
        # NumPy arrays stay on the host.
        return (self.max_length - prefix_lengths).clip(max=self.max_new_tokens)

    def with_key(self, key: Any, first: int = 0) -> Self:
        """Takes a JAX key for each row, or one from which each derives its own by its index, counted from `first`."""
        rows, keys = len(self.max_length), key
        try:
            keys = jnp.stack(key) if isinstance(key, list | tuple) else key
            data: Any = keys if isinstance(keys, np.ndarray) and keys.dtype == np.uint32 else jax.random.key_data(keys)
        except (TypeError, ValueError):
            data = np.zeros(())
        if not data.ndim or data.shape[:-1] not in ((), (rows,)):
            raise ValueError(f"key must be one JAX key, or one for each of the {rows} inputs, got {key!r:.60}")
        if data.shape[-1] != 2:
            # A key of another generator seeds ours.
            bits = functools.partial(jax.random.bits, shape=(2,), dtype=jnp.uint32)
            data = bits(keys) if data.ndim == 1 else jax.lax.map(bits, keys)
        index = np.arange(first, first + rows, dtype=np.int32) * (data.ndim == 1)
        return self.replace(key=(jnp if is_traced(data) else np).broadcast_to(data, (rows, 2)), key_index=index)
