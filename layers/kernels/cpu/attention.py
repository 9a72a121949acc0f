"""Attention that reads, in place, only the cells that some query sees.

A register holds one number for each of a tile of queries, so all the beams and grouped heads share one read of a key.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import ffi
from .ffi import compiled
from .host import LANES
from .tile_passes import OVERRUN, WIDE, add_values, multiply_keys, to_weights

_CACHE_LINE = 64
_FEW_PRODUCTS = 50_000


class _Tile(NamedTuple):
    """Some consecutive queries of one row and KV head. They are counted token by token, and then within the group."""

    row: int
    head: int
    first: int
    size: int
    # In registers.
    width: int


@compiled
def _place(tile: _Tile, item: int, lane: int) -> tuple[int, int]:
    """Where a scratch matrix holds a feature or a cell for one of the tile's queries."""
    return item * tile.width + lane // LANES, lane % LANES


@compiled
def _along(array: Any, axis: int, index: int) -> int:
    """An index on an axis that may have a single entry for all."""
    return min(index, array.shape[axis] - 1)


@compiled
def _list_cells(tile: _Tile, group: int, visible: Any, cells: Any, seen_by: Any) -> int:
    """Lists the cells that any of the tile's queries sees, with a bit in `seen_by` for each that does."""
    source = visible.shape[2]
    seen_by[:] = 0
    for token in range(tile.first // group, (tile.first + tile.size - 1) // group + 1):
        low = max(token * group - tile.first, 0)
        high = min((token + 1) * group - tile.first, tile.size)
        bits = np.int32((1 << high) - (1 << low))
        shown = visible[tile.row, token]
        for cell in range(source):
            seen_by[cell] |= bits * np.int32(shown[cell])
    count = 0
    for cell in range(source):
        cells[count] = cell
        count += seen_by[cell] != 0
    cells[count : count + OVERRUN] = cells[max(count - 1, 0)]
    return count


@compiled
def _add_bias(tile: _Tile, group: int, table: Any, columns: Any, run: int, cells: Any, logits: Any) -> None:
    for lane in range(tile.size):
        token, member = divmod(tile.first + lane, group)
        head = tile.head * group + member
        own_table = table[_along(table, 0, tile.row), _along(table, 1, head), _along(table, 2, token)]
        own_columns = columns[_along(columns, 0, tile.row), _along(columns, 1, token)]
        for index in range(len(cells)):
            cell = cells[index]
            logits[_place(tile, index, lane)] += own_table[own_columns[cell if run == 1 else cell // run]]


@compiled
def _show_logits(tile: _Tile, run: int, cells: Any, seen_by: Any, logits: Any, shown: Any) -> None:
    for lane in range(tile.size):
        token, member = divmod(tile.first + lane, shown.shape[3])
        own = shown[tile.row, token, tile.head, member]
        own[:] = -np.inf
        for index in range(len(cells)):
            if seen_by[cells[index]] >> lane & 1:
                own[cells[index] // run] = logits[_place(tile, index, lane)]


@compiled
def _attend_tile(tile: _Tile, count: int, worker: int, arrays: Any) -> None:
    queries, keys, values, _, table, columns, weighted, sums, shown, lists, registers = arrays
    _, _, _, group, head_dim = queries.shape
    padded_cells = lists[worker, 0]
    cells = padded_cells[:count]
    seen_by = lists[worker, 1]
    by_feature = registers[worker, : head_dim * tile.width]
    summary = registers[worker, head_dim * tile.width :]
    logits = summary[2 * tile.width :]
    own_values = values[tile.row, tile.head]

    # Stale numbers in spare lanes could be denormal, and so slow.
    by_feature[:] = 0
    for lane in range(tile.size):
        token, member = divmod(tile.first + lane, group)
        query = queries[tile.row, token, tile.head, member]
        for feature in range(head_dim):
            by_feature[_place(tile, feature, lane)] = query[feature]
    multiply_keys(tile.width, by_feature, keys[tile.row, tile.head], own_values, padded_cells, count, logits)
    if table.size:
        _add_bias(tile, group, table, columns, keys.shape[2] // columns.shape[2], cells, logits)
    if shown.size:
        _show_logits(tile, keys.shape[2] // shown.shape[4], cells, seen_by, logits, shown)
    to_weights(tile.width, cells, seen_by, logits, summary)
    by_feature[:] = 0
    add_values(tile.width, logits, own_values, cells, by_feature)
    for lane in range(tile.size):
        token, member = divmod(tile.first + lane, group)
        output = weighted[tile.row, token, tile.head, member]
        for feature in range(head_dim):
            output[feature] = by_feature[_place(tile, feature, lane)]
        for which in range(2):
            sums[which, tile.row, token, tile.head, member] = summary[_place(tile, which, lane)]


@compiled
def _width(queries: Any) -> int:
    """How many registers a tile fills. A wide one pays where its last, partly empty, is one of several."""
    return WIDE if queries.shape[1] * queries.shape[3] >= 4 * WIDE * LANES else 1


@compiled
def _tiles(queries: Any) -> int:
    return -(-queries.shape[1] * queries.shape[3] // (_width(queries) * LANES))


@compiled
def _count_chunks(arrays: Any) -> int:
    queries, keys = arrays[:2]
    batch, kv_heads, _, _ = keys.shape
    tiles = batch * _tiles(queries)
    if _tiles(queries) * keys.size < _FEW_PRODUCTS:
        return 1
    # Heads in one chunk share a list of cells.
    return tiles if tiles >= 4 * ffi.WORKERS else tiles * kv_heads


@compiled
def attention(chunk: int, chunks: int, worker: int, arrays: Any) -> None:
    queries, _, _, visible, _, _, _, _, _, lists, _ = arrays
    batch, target, kv_heads, group, _ = queries.shape
    tiles = _tiles(queries)
    width = _width(queries)
    jobs = batch * tiles * kv_heads
    start = jobs * chunk // chunks
    count = 0
    for job in range(start, jobs * (chunk + 1) // chunks):
        place, head = divmod(job, kv_heads)
        row, index = divmod(place, tiles)
        first = index * width * LANES
        tile = _Tile(row, head, first, min(width * LANES, target * group - first), width)
        if job == start or head == 0:
            count = _list_cells(tile, group, visible, lists[worker, 0], lists[worker, 1])
        _attend_tile(tile, count, worker, arrays)


def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array, bias: Any, shown: int
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Each query's largest logit, its total of exp(logit - largest), the values' sum under those, and its logits.

    Args:
        queries: [batch, target, kv_heads, group, head_dim]. The results are laid out alike.
        keys: [batch, kv_heads, source, head_dim], like the values.
        visible: [batch, target, source].
        bias: None, or a table [batch, heads, target, width] and its columns [batch, target, runs], where an axis of 1
            broadcasts. The cells fall into that many equal runs, of each of which a query sees one cell at most.
        shown: For how many such runs to give the logits, which may be 0.
    """
    *leading, head_dim = queries.shape
    padded = keys.shape[2] + OVERRUN
    results = [
        jax.ShapeDtypeStruct(queries.shape, jnp.float32),
        jax.ShapeDtypeStruct((2, *leading), jnp.float32),
        jax.ShapeDtypeStruct((*leading, shown), jnp.float32),
        # Whole cache lines, so that no two workers share one.
        jax.ShapeDtypeStruct((ffi.WORKERS, 2, _CACHE_LINE * math.ceil(padded / _CACHE_LINE)), jnp.int32),
        jax.ShapeDtypeStruct((ffi.WORKERS, (head_dim + 2 + padded) * _width(queries), LANES), jnp.float32),
    ]
    table, columns = (jnp.zeros((0, 0, 0, 0)), jnp.zeros((0, 0, 0))) if bias is None else bias
    arguments = (queries, keys, values, visible, table.astype(jnp.float32), columns.astype(jnp.int32))
    weighted, sums, logits, *_ = ffi.call(_count_chunks, attention, arguments, results)
    return sums[0, ..., None], sums[1, ..., None], weighted, logits
