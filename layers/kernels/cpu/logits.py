"""The two passes over a step's scores that a search needs, each by groups of consecutive tokens."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import ffi
from .exponential import exp
from .ffi import compiled
from .host import LANES
from .vectors import load, splat, store, totals, where, zeros

_SCORES_IN_CHUNK = 100_000
_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000


@compiled
def _count_chunks(arrays: Any) -> int:
    scores = arrays[0]
    return min(len(scores), scores.size // _SCORES_IN_CHUNK)


@compiled
def _ordered(bits: Any) -> Any:
    """Turns a float's bits into an integer in the floats' order, and back."""
    return np.int32(bits ^ (bits >> 31) & _MAGNITUDE)


@compiled
def _largest(values: Any) -> Any:
    """NaN if any value is. LLVM vectorises the maxima of integers, but not of floats."""
    largest = np.int32(-_MAGNITUDE)
    magnitude = np.int32(0)
    for index in range(len(values)):
        bits = np.float32(values[index]).view(np.int32)
        largest = max(largest, _ordered(bits))
        magnitude = max(magnitude, np.int32(bits & _MAGNITUDE))
    return np.float32(np.nan) if magnitude > _INFINITY else np.int32(_ordered(largest)).view(np.float32)


@compiled
def maxima(chunk: int, chunks: int, worker: int, arrays: Any) -> None:
    scores, size, found = arrays
    for row in range(len(scores) * chunk // chunks, len(scores) * (chunk + 1) // chunks):
        for group in range(found.shape[1]):
            found[row, group] = _largest(scores[row, group * size[0] : (group + 1) * size[0]])


@compiled
def exponentials(chunk: int, chunks: int, worker: int, arrays: Any) -> None:
    scores, size, shifts, found = arrays
    rows, vocab_size = scores.shape
    for row in range(rows * chunk // chunks, rows * (chunk + 1) // chunks):
        shift = splat(shifts[row, 0])
        for group in range(found.shape[1]):
            start = group * size[0]
            end = min(start + size[0], vocab_size)
            rest = (end - start) % LANES
            total = zeros(1)
            for column in range(start, end - rest, LANES):
                total = total + exp(load(scores, (row,), column, LANES, "floats") - shift)
            if rest:
                last = load(scores, (row,), end - rest, rest, "floats") - shift
                total = total + exp(where((1 << rest) - 1, last, splat(-np.inf)))
            store(found, (row,), group, 1, totals(total, 1, "floats"))


def _by_group(kernel: Any, scores: jax.Array, size: int, *others: jax.Array) -> jax.Array:
    rows, vocab_size = scores.shape
    result = jax.ShapeDtypeStruct((rows, -(-vocab_size // size)), jnp.float32)
    return ffi.call(_count_chunks, kernel, (scores, jnp.full(1, size, jnp.int32), *others), [result])[0]


def group_maxima(scores: jax.Array, size: int) -> jax.Array:
    """The largest of each `size` scores in each row of float32 [rows, vocab]."""
    return _by_group(maxima, scores, size)


def group_totals(scores: jax.Array, size: int, shifts: jax.Array) -> jax.Array:
    """Each group's sum of exp(score - shift), where `shifts` [rows, 1] is at least the row's largest score."""
    return _by_group(exponentials, scores, size, shifts)
