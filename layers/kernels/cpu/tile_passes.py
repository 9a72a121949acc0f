"""Attention's three passes over the cells for a tile of queries: `width` registers, with a query in each lane.

Scratch matrices have a row for each register: item i of a tile, be it a feature or a cell, has the rows from
i * width on. A query's sums have the same order at any width.
"""

from typing import Any

import numpy as np

from .exponential import exp
from .ffi import compiled
from .host import LANES
from .vectors import broadcast, load, maximum, multiply_add, prefetch, run_of, splat, store, where, zeros

# A wide tile spends fewer loads on a product. Each of its queries needs one of 32 bits, and its sums the registers.
WIDE = min(3, 32 // LANES)
# The last turn of a loop over the cells reads up to this many past their end.
OVERRUN = 16
_CACHE_LINE = 64
_LOWEST = np.finfo(np.float32).min
# The values of so many cells stay in the first-level cache while all their features are summed.
_CELLS_AT_ONCE = 64


@compiled
def _fetch_row(matrix: Any, row: int) -> None:
    for offset in range(0, matrix.strides[0], _CACHE_LINE):
        prefetch(matrix, row * matrix.strides[0] + offset)


@compiled
def _four(cells: Any) -> Any:
    return cells[0], cells[1], cells[2], cells[3]


@compiled
def _eight(cells: Any) -> Any:
    return _four(cells) + _four(cells[4:])


def _passes(width: int, at_once: int, first_of: Any) -> tuple[Any, Any, Any]:
    """The passes, whose products take `at_once` keys or features at a time. `first_of` makes a tuple of so many."""
    count = width * at_once

    @compiled
    def multiply_keys(by_feature: Any, keys: Any, values: Any, cells: Any, length: int, logits: Any) -> None:
        for start in range(0, length, at_once):
            for index in range(start, start + at_once):
                _fetch_row(keys, cells[index + OVERRUN // 2])
                if index < _CELLS_AT_ONCE:
                    _fetch_row(values, cells[index])
            rows = first_of(cells[start:])
            sums = zeros(count)
            for feature in range(keys.shape[1]):
                queries = load(by_feature, run_of(feature * width, width), 0, LANES, "floats")
                sums = multiply_add(sums, broadcast(keys, rows, (feature,)), queries)
            store(logits, run_of(start * width, count), 0, LANES, sums)

    @compiled
    def to_weights(cells: Any, seen_by: Any, logits: Any, summary: Any) -> None:
        shifts = zeros(width) + splat(_LOWEST)
        for index in range(len(cells)):
            rows = run_of(index * width, width)
            masked = where(seen_by[cells[index]], load(logits, rows, 0, LANES, "floats"), splat(-np.inf))
            store(logits, rows, 0, LANES, masked)
            shifts = maximum(shifts, masked)
        store(summary, run_of(0, width), 0, LANES, shifts)
        for register in range(width):
            shift = load(summary, (register,), 0, LANES, "floats")
            total = zeros(1)
            for row in range(register, len(cells) * width, width):
                weight = exp(load(logits, (row,), 0, LANES, "floats") - shift)
                store(logits, (row,), 0, LANES, weight)
                total = total + weight
            store(summary, (width + register,), 0, LANES, total)

    @compiled
    def add_values(weights: Any, values: Any, cells: Any, by_feature: Any) -> None:
        head_dim = values.shape[1]
        whole = head_dim - head_dim % at_once
        for low in range(0, len(cells), _CELLS_AT_ONCE):
            high = min(low + _CELLS_AT_ONCE, len(cells))
            fetched = high
            for start in range(0, whole, at_once):
                # Each turn fetches its share of the next cells' values.
                while fetched < min(high + _CELLS_AT_ONCE * (start + at_once) // whole, len(cells)):
                    _fetch_row(values, cells[fetched])
                    fetched += 1
                sums = load(by_feature, run_of(start * width, count), 0, LANES, "floats")
                for index in range(low, high):
                    own = load(weights, run_of(index * width, width), 0, LANES, "floats")
                    sums = multiply_add(sums, broadcast(values, (cells[index],), run_of(start, at_once)), own)
                store(by_feature, run_of(start * width, count), 0, LANES, sums)
            for feature in range(whole, head_dim):
                total = load(by_feature, run_of(feature * width, width), 0, LANES, "floats")
                for index in range(low, high):
                    own = load(weights, run_of(index * width, width), 0, LANES, "floats")
                    total = multiply_add(total, broadcast(values, (cells[index],), (feature,)), own)
                store(by_feature, run_of(feature * width, width), 0, LANES, total)

    return multiply_keys, to_weights, add_values


# Eight independent sums, or more, keep the multipliers busy.
_narrow_keys, _narrow_weights, _narrow_values = _passes(1, 8, _eight)
_wide_keys, _wide_weights, _wide_values = _passes(WIDE, 4, _four)


@compiled
def multiply_keys(width: int, by_feature: Any, keys: Any, values: Any, cells: Any, length: int, logits: Any) -> None:
    """Writes the logits of the queries in `by_feature` for the first `length` cells, and fetches the first values."""
    if width == 1:
        _narrow_keys(by_feature, keys, values, cells, length, logits)
    else:
        _wide_keys(by_feature, keys, values, cells, length, logits)


@compiled
def to_weights(width: int, cells: Any, seen_by: Any, logits: Any, summary: Any) -> None:
    """Turns the logits into exp(logit - shift) in place. The shift and the weights' total are `summary`'s items."""
    if width == 1:
        _narrow_weights(cells, seen_by, logits, summary)
    else:
        _wide_weights(cells, seen_by, logits, summary)


@compiled
def add_values(width: int, weights: Any, values: Any, cells: Any, by_feature: Any) -> None:
    """Adds the cells' values, under each query's weights, to `by_feature`."""
    if width == 1:
        _narrow_values(weights, values, cells, by_feature)
    else:
        _wide_values(weights, values, cells, by_feature)
