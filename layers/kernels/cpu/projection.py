"""`x @ weight.T` on the weight as it is stored, for the rows that are in use.

Each output is one dot product, summed in the same order whatever the batch is.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numba import types
from numba.extending import overload

from ..products import INT8_STEP, SMALLEST_INT8_STEP
from . import ffi, host
from .ffi import compiled
from .host import LANES
from .vectors import as_floats, broadcast, load, multiply_add, prefetch, run_of, store, totals, zeros

# A tile of sums, its weights and one input fill the registers.
_HAS_FEW_REGISTERS = host.REGISTERS == 16
STRIP = 3 if _HAS_FEW_REGISTERS else min(6, LANES)
_CACHE_LINE = 64
# The weights in a chunk, and the inputs that meet them at one time, share the second-level cache.
_CHUNK_BYTES = 384 * 1024
_BLOCK_BYTES = 256 * 1024
_FETCH_AHEAD = 1024
_FEW_PRODUCTS = 100_000
_CHUNK_PRODUCTS = 2_000_000
_PER_REGISTER = {"floats": LANES, "pairs": 2 * LANES, "shorts": 2 * LANES, "bytes": 4 * LANES}
_KIND_OF_INPUT = {types.float32: "floats", types.uint16: "pairs", types.int16: "shorts", types.int8: "bytes"}


def _tile(x: Any, rows: Any, weight: Any, first: int, ahead: int, stride: int) -> Any:
    """The products of some rows with the strip of the weight from `first` on, as a register for each row.

    Meanwhile it fetches the weights from the byte `ahead` on, `stride` bytes at each turn.
    """


@overload(_tile, jit_options=ffi.OPTIONS, strict=False)
def _(x: Any, rows: Any, weight: Any, first: Any, ahead: Any, stride: Any) -> Any:
    kind = _KIND_OF_INPUT[x.dtype]
    size = _PER_REGISTER[kind]
    count = len(rows) * STRIP
    lines = -(-STRIP * size * weight.dtype.bitwidth // 8 // _CACHE_LINE)

    def tile(x: Any, rows: Any, weight: Any, first: int, ahead: int, stride: int) -> Any:
        strip = run_of(first, STRIP)
        sums = zeros(count)
        rest = weight.shape[1] % size
        whole = weight.shape[1] - rest
        for column in range(0, whole, size):
            prefetch(weight, ahead)
            if stride > _CACHE_LINE:
                for line in range(1, lines):
                    prefetch(weight, ahead + line * _CACHE_LINE)
            ahead += stride
            sums = multiply_add(sums, load(x, rows, column, size, kind), load(weight, strip, column, size, kind))
        if rest:
            sums = multiply_add(sums, load(x, rows, whole, rest, kind), load(weight, strip, whole, rest, kind))
        return totals(sums, STRIP, kind)

    return tile


@compiled
def _write_tile(x: Any, rows: Any, order: Any, weight: Any, first: int, fetch: Any, scales: Any, y: Any) -> None:
    products = _tile(x, rows, weight, first, *fetch)
    if scales is not None:
        steps, excess, scale = scales
        products = as_floats(products, broadcast(excess, rows, (0,))) * broadcast(steps, rows, (0,))
        products = products * load(scale, (0,), first, STRIP, "floats")
    store(y, order, first, STRIP, products)


@compiled
def _multiply(chunk: int, chunks: int, x: Any, used: Any, order: Any, weight: Any, scales: Any, y: Any) -> None:
    """One chunk of the outputs. `x` holds only the used rows, and `order` their places and then their number."""
    outputs, inputs = weight.shape
    strips = -(-outputs // STRIP)
    start = strips * chunk // chunks * STRIP
    end = min(strips * (chunk + 1) // chunks * STRIP, outputs)
    for row in range(len(y)):
        if not used[row]:
            y[row, start:end] = 0
    count = order[len(y)]
    row_bytes = inputs * weight.itemsize
    # A product of 16-bit integers needs a register of its own, which a fourth row would not leave.
    tile_rows = 3 if _HAS_FEW_REGISTERS and x.itemsize == 2 else 4
    block = max(1, _BLOCK_BYTES // (x.strides[0] * tile_rows)) * tile_rows
    for low in range(0, count, block):
        high = min(low + block, count)
        # The tiles of one strip share the fetching of a later one.
        share = STRIP * row_bytes // -(-(high - low) // tile_rows)
        stride = share * 4 * LANES // (inputs * x.itemsize)
        for wanted in range(start, end, STRIP):
            # The last strip moves back to fit, and writes some outputs a second time.
            first = min(wanted, outputs - STRIP)
            ahead = (first + STRIP) * row_bytes + _FETCH_AHEAD
            for row in range(low, high, tile_rows):
                fetch = (ahead, stride)
                ahead += share
                if high - row == 1:
                    _write_tile(x, (row,), (order[row],), weight, first, fetch, scales, y)
                elif high - row == 2:
                    _write_tile(x, (row, row + 1), (order[row], order[row + 1]), weight, first, fetch, scales, y)
                elif high - row == 3 or tile_rows == 3:
                    places = (order[row], order[row + 1], order[row + 2])
                    _write_tile(x, (row, row + 1, row + 2), places, weight, first, fetch, scales, y)
                else:
                    places = (order[row], order[row + 1], order[row + 2], order[row + 3])
                    _write_tile(x, (row, row + 1, row + 2, row + 3), places, weight, first, fetch, scales, y)


@compiled
def _list_used(used: Any, order: Any) -> int:
    count = 0
    for row in range(len(used)):
        if used[row]:
            order[count] = row
            count += 1
    order[len(used)] = count
    return count


@compiled
def _chunks(rows: int, weight: Any) -> int:
    if rows * weight.size < _FEW_PRODUCTS:
        return 1
    # Threads finish together if they get equally many chunks, and none is long.
    for_cache = weight.size * weight.itemsize // _CHUNK_BYTES
    for_balance = min(rows * weight.size // _CHUNK_PRODUCTS, 16 * ffi.WORKERS)
    each = max(-(-max(for_cache, for_balance) // ffi.WORKERS), 2)
    return min(each * ffi.WORKERS, len(weight) // STRIP)


@compiled
def _gather(arrays: Any) -> int:
    x, used, weight, _, order, packed = arrays
    count = _list_used(used, order)
    for index in range(count):
        source = x[order[index]]
        target = packed[index]
        for column in range(len(source)):
            target[column] = source[column]
    return _chunks(count, weight)


@compiled
def float_projection(chunk: int, chunks: int, worker: int, arrays: Any) -> None:
    _, used, weight, y, order, packed = arrays
    _multiply(chunk, chunks, packed, used, order, weight, None, y)


@compiled
def _gather_rounded(arrays: Any) -> int:
    x, used, weight, _, _, order, packed, steps, excess = arrays
    count = _list_used(used, order)
    for index in range(count):
        source = x[order[index]]
        target = packed[index]
        # The bits of magnitudes are in their order, with NaN on top.
        largest = np.int32(0)
        for column in range(len(source)):
            largest = max(largest, np.int32(np.float32(source[column]).view(np.int32) & 0x7FFFFFFF))
        step = np.int32(largest).view(np.float32) * INT8_STEP
        step = SMALLEST_INT8_STEP if step < SMALLEST_INT8_STEP else step
        total = np.int32(0)
        for column in range(len(source)):
            rounded = np.int32(np.rint(source[column] / step)) if step < np.inf else np.int32(0)
            target[column] = rounded
            total = np.int32(total + rounded)
        steps[index, 0] = step
        excess[index, 0] = 128 * total if host.HAS_VNNI else 0
    return _chunks(count, weight)


@compiled
def int8_projection(chunk: int, chunks: int, worker: int, arrays: Any) -> None:
    _, used, weight, scale, y, order, packed, steps, excess = arrays
    _multiply(chunk, chunks, packed, used, order, weight, (steps, excess, scale), y)


def _results(x: Any, weight: Any, packed: Any) -> list[jax.ShapeDtypeStruct]:
    """The product, and scratch arrays. Rows a multiple of 4 KB apart would compete for the same places in the cache."""
    rows, inputs = x.shape
    width = -(-inputs // _CACHE_LINE) * _CACHE_LINE + _CACHE_LINE // np.dtype(packed).itemsize
    return [
        jax.ShapeDtypeStruct((rows, len(weight)), jnp.float32),
        jax.ShapeDtypeStruct((rows + 1,), jnp.int32),
        jax.ShapeDtypeStruct((rows, width), packed),
    ]


def project(x: jax.Array, used: jax.Array, weight: jax.Array) -> jax.Array:
    """The float32 product of floats [rows, inputs] and floats [outputs, inputs]."""
    if not (host.HAS_BFLOAT16 and x.dtype == weight.dtype == jnp.bfloat16):
        x = x.astype(jnp.float32)
    return ffi.call(_gather, float_projection, (x, used, weight), _results(x, weight, x.dtype))[0]


def project_int8(x: jax.Array, used: jax.Array, integers: jax.Array, scale: jax.Array) -> jax.Array:
    """The product of float32 [rows, inputs], which it rounds, with `integers` [outputs, inputs] times `scale`."""
    results = _results(x, integers, jnp.int8 if host.HAS_VNNI else jnp.int16)
    results += [jax.ShapeDtypeStruct((len(x), 1), dtype) for dtype in (jnp.float32, jnp.int32)]
    return ffi.call(_gather_rounded, int8_projection, (x, used, integers, scale.reshape(1, -1)), results)[0]
