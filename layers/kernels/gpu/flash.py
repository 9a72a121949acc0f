"""Attention's forward pass as one Mosaic GPU kernel for Hopper. Without a GPU, Pallas's interpreter runs it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from ....configs.masks import Mask
from ...attention.blockwise import Attended
from ...attention.dense import LOWEST, Keys, Pattern, Queries
from ...attention.masks import visible, within_segments
from ...attention.tiles import Index, tiles_in_reach
from ...tokens import Tokens
from .. import platform

OLDEST_JAX = (0, 12, 1)
# The rows of one wgmma instruction, and the 16-bit elements in one swizzled row of shared memory.
TILE = 64
# One tile of keys and values arrives while another is in use.
_BUFFERS = 2
# A wgmma has 256 columns at most, and wider float32 tiles overflow shared memory.
_WIDEST_HEAD = {"bfloat16": 256, "float16": 256, "float32": 128}
_SWIZZLE_BYTES = 128
_WAY_OUT = 'use backend="blockwise"'

Ref = Any


class _Running(NamedTuple):
    """Each query's softmax so far, with the fields of `dense.Partial`."""

    shift: Float[Array, " tile"]
    total: Float[Array, " tile"]
    weighted: Float[Array, "tile head_dim"]


class _KeyTiles(NamedTuple):
    """For each tile of queries, the first key tile in reach, and how many run from there to the last."""

    first: Int[Array, "batch rows"]
    visits: Int[Array, "batch rows"]


class _Inputs(NamedTuple):
    """The kernel's operands, padded to whole tiles."""

    queries: Ref
    keys: Ref
    values: Ref
    query_tokens: Tokens
    key_tokens: Tokens
    key_tiles: _KeyTiles


class _Shared(NamedTuple):
    """Shared memory, and the barriers that say when a copy into it has arrived. Only float32 needs `weights`."""

    queries: Ref
    keys: Ref
    values: Ref
    weights: Ref | None
    queries_arrived: Ref
    buffer_arrived: Ref


def _shared_memory(head_dim: int, dtype: jnp.dtype) -> _Shared:
    def swizzled(*shape: int) -> Ref:
        tiling = plgpu.TilingTransform((8, _SWIZZLE_BYTES // dtype.itemsize))  # pyright: ignore[reportAbstractUsage]
        swizzle = plgpu.SwizzleTransform(_SWIZZLE_BYTES)  # pyright: ignore[reportAbstractUsage]
        return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))

    wide = dtype == jnp.float32
    return _Shared(
        queries=swizzled(TILE, head_dim),
        keys=swizzled(_BUFFERS, TILE, head_dim),
        values=swizzled(_BUFFERS, head_dim, TILE) if wide else swizzled(_BUFFERS, TILE, head_dim),
        weights=swizzled(TILE, TILE) if wide else None,
        queries_arrived=plgpu.Barrier(),
        buffer_arrived=plgpu.Barrier(num_arrivals=2, num_barriers=_BUFFERS),
    )


def _spread(vector: Array, axis: int, width: int = TILE) -> Array:
    """Repeats one value a query (axis 0) or a key (axis 1) over a tile, in the registers where wgmma puts it."""
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, (TILE, width), [axis]), plgpu.Layout.WGMMA)


def _load_tokens(tokens: Tokens, batch: Index, tile: Index, axis: int) -> Tokens:
    layout = plgpu.Layout.WGMMA.reduce(1 - axis)
    span = pl.ds(tile * TILE, TILE)
    return jax.tree.map(
        lambda ref: _spread(plgpu.load(ref.at[batch, span], layout=layout, optimized=False), axis), tokens
    )


def _logits(shared: _Shared, buffer: Index) -> Float[Array, "tile tile"]:
    def multiply(product: Ref) -> Array:
        plgpu.wgmma(product, shared.queries, shared.keys.at[buffer].transpose((1, 0)))
        return product[...]

    return pl.run_scoped(multiply, plgpu.ACC((TILE, TILE), jnp.float32))


def _before_any_key(head_dim: int) -> _Running:
    return _Running(
        shift=plgpu.layout_cast(jnp.full(TILE, LOWEST, jnp.float32), plgpu.Layout.WGMMA.reduce(1)),
        total=plgpu.layout_cast(jnp.zeros(TILE, jnp.float32), plgpu.Layout.WGMMA.reduce(1)),
        weighted=plgpu.layout_cast(jnp.zeros((TILE, head_dim), jnp.float32), plgpu.Layout.WGMMA),
    )


def _absorb(running: _Running, logits: Float[Array, "tile tile"], shared: _Shared, buffer: Index) -> _Running:
    """Adds one tile of keys to the running softmax."""
    shift = jnp.maximum(running.shift, logits.max(axis=1))
    decay = jnp.exp(running.shift - shift)
    weights = jnp.exp(logits - _spread(shift, 0))
    if shared.weights is None:
        left = weights.astype(shared.values.dtype)
        right = shared.values.at[buffer]
    else:
        # A tf32 wgmma reads both operands from shared memory, with the summed axis last.
        shared.weights[...] = weights
        plgpu.commit_smem()
        left = shared.weights
        right = shared.values.at[buffer].transpose((1, 0))
    decayed: Ref = plgpu.ACC.init(running.weighted * _spread(decay, 0, running.weighted.shape[1]))
    weighted = pl.run_state(lambda product: plgpu.wgmma(product, left, right))(decayed)
    return _Running(shift=shift, total=decay * running.total + weights.sum(axis=1), weighted=weighted)


def _kernel(mask: Mask, inputs: _Inputs, output: Ref, log_total: Ref, shared: _Shared) -> None:
    """One warpgroup attends from one tile of one head's queries."""
    batch = jax.lax.axis_index("batch")
    head = jax.lax.axis_index("head")
    row = jax.lax.axis_index("row")
    kv_head = jax.lax.div(head, jnp.int32(inputs.queries.shape[1] // inputs.keys.shape[1]))
    first = inputs.key_tiles.first[batch, row]
    count = inputs.key_tiles.visits[batch, row]
    rows = (batch, head, pl.ds(row * TILE, TILE))
    head_dim = output.shape[-1]

    def fetch(step: Index, buffer: Index) -> None:
        @pl.when(step < count)
        def _() -> None:
            span = pl.ds((first + step) * TILE, TILE)
            arrived = shared.buffer_arrived.at[buffer]
            values = (span,) if shared.weights is None else (slice(None), span)
            plgpu.copy_gmem_to_smem(inputs.keys.at[batch, kv_head, span], shared.keys.at[buffer], arrived)
            plgpu.copy_gmem_to_smem(inputs.values.at[batch, kv_head, *values], shared.values.at[buffer], arrived)

    plgpu.copy_gmem_to_smem(inputs.queries.at[rows], shared.queries, shared.queries_arrived)
    for buffer in range(_BUFFERS):
        fetch(jnp.int32(buffer), jnp.int32(buffer))
    query_tokens = _load_tokens(inputs.query_tokens, batch, row, 0)
    plgpu.barrier_wait(shared.queries_arrived)

    def visit(step: Index, running: _Running) -> _Running:
        buffer = jax.lax.rem(step, jnp.int32(_BUFFERS))
        shown = visible(within_segments(mask), query_tokens, _load_tokens(inputs.key_tokens, batch, first + step, 1))
        plgpu.barrier_wait(shared.buffer_arrived.at[buffer])
        running = _absorb(running, jnp.where(shown, _logits(shared, buffer), -jnp.inf), shared, buffer)
        # Both products are done with the buffer, and Pallas syncs the warps before it starts a copy.
        fetch(step + _BUFFERS, buffer)
        return running

    whole = jax.lax.fori_loop(jnp.int32(0), count, visit, _before_any_key(head_dim))
    total = jnp.where(whole.total == 0, 1.0, whole.total)
    output[rows] = whole.weighted / _spread(total, 0, head_dim)
    log_total[rows] = whole.shift + jnp.log(total)


def _key_tiles(queries: Tokens, keys: Tokens, mask: Mask) -> _KeyTiles:
    rows = jax.tree.map(lambda array: array.reshape(len(array), -1, 1, TILE), queries)
    columns = jax.tree.map(lambda array: array.reshape(len(array), 1, -1, TILE), keys)
    reach = tiles_in_reach(rows, columns, mask)
    index = jax.lax.broadcasted_iota(jnp.int32, reach.shape, 2)
    first = jnp.where(reach, index, reach.shape[2]).min(axis=2)
    stop = jnp.where(reach, index + 1, 0).max(axis=2)
    return _KeyTiles(first=first, visits=jnp.maximum(stop - first, 0))


def _padded(array: Array, axes: int) -> Array:
    """Zeros up to whole tiles on the last `axes` axes. They add nothing to a logit, and segment 0 is padding."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - axes) + [(0, -size % TILE) for size in array.shape[-axes:]])


def _operands(queries: Queries, keys: Keys, mask: Mask) -> _Inputs:
    query_tokens = jax.tree.map(lambda array: _padded(array.astype(jnp.int32), 1), queries.tokens)
    key_tokens = jax.tree.map(lambda array: _padded(array.astype(jnp.int32), 1), keys.tokens)
    values = _padded(keys.values, 2)
    return _Inputs(
        queries=_padded(jax.lax.collapse(queries.vectors, 1, 3), 2),
        keys=_padded(keys.keys, 2),
        values=values.swapaxes(2, 3) if values.dtype == jnp.float32 else values,
        query_tokens=query_tokens,
        key_tokens=key_tokens,
        key_tiles=_key_tiles(query_tokens, key_tokens, mask),
    )


def _check(queries: Queries, keys: Keys, pattern: Pattern) -> None:
    if pattern.bias is not None:
        raise ValueError(f'backend="pallas" takes no attention bias, got a {type(pattern.bias).__name__}; {_WAY_OUT}')
    if pattern.dropout_rate > 0 and pattern.dropout_key is not None:
        raise ValueError(f'backend="pallas" has no attention dropout, got a rate of {pattern.dropout_rate}; {_WAY_OUT}')
    dtypes = [array.dtype.name for array in (queries.vectors, keys.keys, keys.values)]
    if len(set(dtypes)) > 1 or dtypes[0] not in _WIDEST_HEAD:
        raise ValueError(
            f'backend="pallas" needs queries, keys and values to share a dtype among {list(_WIDEST_HEAD)}, '
            f"got {dtypes}; {_WAY_OUT}"
        )
    head_dim = queries.vectors.shape[-1]
    widest = _WIDEST_HEAD[dtypes[0]]
    if head_dim > widest:
        raise ValueError(f'backend="pallas" takes a head_dim up to {widest} in {dtypes[0]}, got {head_dim}; {_WAY_OUT}')
    if jax.__version_info__ < OLDEST_JAX:
        oldest = ".".join(map(str, OLDEST_JAX))
        raise ValueError(f'backend="pallas" needs jax {oldest} or later, got {jax.__version__}; upgrade or {_WAY_OUT}')


def _interpreter() -> Any:
    """The interpreter's settings on the CPU, and None where the kernel compiles."""
    if platform.current().interprets_kernels:
        # JAX has no public name for this yet.
        from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

        return InterpretGPUParams(detect_races=True)
    device = jax.devices()[0]
    if getattr(device, "compute_capability", None) != "9.0":
        raise ValueError(f'backend="pallas" needs a Hopper GPU (H100, H200), got {device.device_kind}; {_WAY_OUT}')
    return None


def flash_forward(queries: Queries, keys: Keys, pattern: Pattern) -> Attended:
    """A `blockwise.Forward` for keys without a lineage. The GPU multiplies float32 as tf32, as XLA does by default."""
    _check(queries, keys, pattern)
    inputs = _operands(queries, keys, pattern.mask)
    shape = inputs.queries.shape
    batch, heads, length, width = shape
    output, log_total = plgpu.kernel(
        functools.partial(_kernel, pattern.mask),
        out_type=(jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape[:3], jnp.float32)),
        scratch_types=[_shared_memory(width, inputs.queries.dtype)],
        grid=(batch, heads, length // TILE),
        grid_names=("batch", "head", "row"),
        # Under the default, warpgroup semantics, `~` in a mask fails to lower.
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=_interpreter(),
        kernel_name="flash_forward",
    )(inputs)
    *leading, target, head_dim = queries.vectors.shape
    return Attended(
        output=output[:, :, :target, :head_dim].reshape(queries.vectors.shape),
        log_total=log_total[:, :, :target].reshape(*leading, target, 1),
    )
