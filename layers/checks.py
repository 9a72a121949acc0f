"""Checks of what callers pass. A fault raises where its values are concrete; under jit, the caller makes it NaN."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, Shaped

AnyArray = Array | np.ndarray
# Beside a shape in an annotation: the function also takes lists, and refuses a wrong shape or type in its own words.
Unchecked = ArrayLike | Sequence[Any]


def concrete(value: Any) -> np.ndarray | None:
    """The value on the host, or None while it is being traced."""
    return None if isinstance(value, jax.core.Tracer) else np.asarray(value)


def describe(array: AnyArray) -> str:
    """An array's type and shape, for an error message: `int32[2, 5]`."""
    return f"{array.dtype}{list(array.shape)}"


def refuse(faults: Bool[AnyArray, "*shape"], message: str, values: Shaped[AnyArray, "*shape"]) -> None:
    """Raises at the first fault, if the faults are concrete. `message` is formatted with its `row` and `value`."""
    known = concrete(faults)
    if known is not None and known.any():
        where = tuple(np.argwhere(known)[0])
        raise ValueError(message.format(row=where[0], value=np.asarray(values)[where]))


def as_token_ids(token_ids: Int[ArrayLike, "batch length"] | Unchecked) -> Int[Array, "batch length"]:
    """Token ids as int32 on the device. An id that was outside a vocabulary stays outside it."""
    known = concrete(token_ids)
    ids = jnp.asarray(token_ids) if known is None else known
    if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"token ids must be integers [batch, length], got {describe(ids)}")
    if known is None:
        return jnp.asarray(ids, jnp.int32)
    # Narrowing would wrap a huge id around into the vocabulary, and `jnp.asarray` compiles for each shape.
    return jax.device_put(np.clip(known.astype(np.int64), -(2**31), 2**31 - 1).astype(np.int32))


def row_lengths(lengths: Int[ArrayLike, " batch"] | Unchecked | None, batch: int, width: int) -> Int[Array, " batch"]:
    """Checked counts of real tokens in right-padded rows. None means that all are real."""
    if lengths is None:
        return jnp.asarray(np.full(batch, width, np.int32))
    known = concrete(lengths)
    lengths = jnp.asarray(lengths)
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(f"lengths must be {batch} integers, one a row, got {describe(lengths)}")
    if known is not None and ((known < 0) | (known > width)).any():
        raise ValueError(f"lengths must be between 0 and the rows' width of {width}, got {known.tolist()}")
    return lengths.astype(jnp.int32)
