"""Attention as one Mosaic GPU kernel for Hopper. Without a GPU, Pallas's interpreter runs it.

`flash.py` and `cached.py` prepare its operands. They differ in how it learns which keys a query sees.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from ....configs.masks import Mask
from ...attention.dense import LOWEST
from ...attention.masks import visible, within_segments
from ...attention.tiles import Index
from ...tokens import Tokens
from .. import platform
from .products import PIECES, TILE, Ref, pieces_of, product, shared_tiles, stored_pieces

# A wgmma has 256 columns at most, and wider float32 tiles overflow shared memory.
WIDEST_HEAD = {"bfloat16": 256, "float16": 256, "float32": 128}


class KeyTiles(NamedTuple):
    """For each tile of queries, the run of key tiles to visit."""

    first: Int[Array, "batch rows"]
    stop: Int[Array, "batch rows"]

    @classmethod
    def spanning(cls, needed: Bool[Array, "batch rows columns"]) -> "KeyTiles":
        """The shortest runs that hold all the needed tiles."""
        index = jax.lax.broadcasted_iota(jnp.int32, needed.shape, 2)
        first = jnp.where(needed, index, needed.shape[2]).min(axis=2)
        return cls(first=first, stop=jnp.where(needed, index + 1, 0).max(axis=2))


class Operands(NamedTuple):
    """Queries, keys and values [batch, heads, length, head_dim] in whole tiles, and either tokens or an addend.

    Attributes:
        addend: [batch, heads or 1, queries, keys] for the logits, with -inf at a hidden key. Under one tile of queries,
            it needs only a multiple of 8 rows, and the results of the other rows mean nothing.
    """

    queries: Ref
    keys: Ref
    values: Ref
    key_tiles: KeyTiles
    query_tokens: Tokens | None = None
    key_tokens: Tokens | None = None
    addend: Ref | None = None


class _Running(NamedTuple):
    """Each query's softmax so far, with the fields of `dense.Partial`."""

    shift: Float[Array, " tile"]
    total: Float[Array, " tile"]
    weighted: Float[Array, "tile head_dim"]


class _Shared(NamedTuple):
    """Shared memory, and the barriers that say when a buffer's copies have arrived. Only float32 needs `pieces`."""

    queries: Ref
    keys: Ref
    values: Ref
    pieces: Ref | None
    addend: Ref | None
    arrived: Ref


def _shared_memory(operands: Operands) -> _Shared:
    dtype = operands.keys.dtype
    head_dim = operands.keys.shape[-1]
    wide = dtype == jnp.float32
    # One tile arrives while another is in use. A float32 tile is used from registers, so one buffer serves.
    buffers = 1 if wide else 2
    has_addend = operands.addend is not None
    return _Shared(
        queries=shared_tiles(PIECES, head_dim, jnp.bfloat16) if wide else shared_tiles(1, head_dim, dtype),
        keys=shared_tiles(buffers, head_dim, dtype),
        values=shared_tiles(buffers, head_dim, dtype),
        pieces=shared_tiles(PIECES, head_dim, jnp.bfloat16) if wide else None,
        addend=shared_tiles(buffers, TILE, jnp.float32) if has_addend else None,
        arrived=plgpu.Barrier(num_arrivals=2 + has_addend, num_barriers=buffers),
    )


def _spread(vector: Array, axis: int, width: int = TILE) -> Array:
    """Repeats one value a query (axis 0) or a key (axis 1) over a tile, in the registers where wgmma puts it."""
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, (TILE, width), [axis]), plgpu.Layout.WGMMA)


def _load_tokens(tokens: Tokens | None, batch: Index, tile: Index, axis: int) -> Any:
    layout = plgpu.Layout.WGMMA.reduce(1 - axis)
    span = pl.ds(tile * TILE, TILE)
    return jax.tree.map(
        lambda ref: _spread(plgpu.load(ref.at[batch, span], layout=layout, optimized=False), axis), tokens
    )


def _load_tile(ref: Ref) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False)


def _as_pieces(tile: Ref, shared: _Shared) -> list[Ref]:
    """A tile of keys or values as wgmma reads it."""
    return [tile] if shared.pieces is None else stored_pieces(_load_tile(tile), shared.pieces)


def _before_any_key(head_dim: int) -> _Running:
    return _Running(
        shift=plgpu.layout_cast(jnp.full(TILE, LOWEST, jnp.float32), plgpu.Layout.WGMMA.reduce(1)),
        total=plgpu.layout_cast(jnp.zeros(TILE, jnp.float32), plgpu.Layout.WGMMA.reduce(1)),
        weighted=plgpu.layout_cast(jnp.zeros((TILE, head_dim), jnp.float32), plgpu.Layout.WGMMA),
    )


def _absorb(running: _Running, logits: Float[Array, "tile tile"], values: list[Ref], dtype: Any) -> _Running:
    """Adds one tile of keys to the running softmax."""
    shift = jnp.maximum(running.shift, logits.max(axis=1))
    decay = jnp.exp(running.shift - shift)
    weights = jnp.exp(logits - _spread(shift, 0))
    weighted = running.weighted * _spread(decay, 0, running.weighted.shape[1])
    weighted += product(pieces_of(weights.astype(dtype)), values)
    return _Running(shift=shift, total=decay * running.total + weights.sum(axis=1), weighted=weighted)


def _kernel(mask: Mask | None, operands: Operands, output: Ref, log_total: Ref, shared: _Shared) -> None:
    """One warpgroup attends from one tile of one head's queries, over its share of the key tiles."""
    batch = jax.lax.axis_index("batch")
    head = jax.lax.axis_index("head")
    shares = output.shape[0]
    row = jax.lax.div(jax.lax.axis_index("task"), jnp.int32(shares))
    share = jax.lax.rem(jax.lax.axis_index("task"), jnp.int32(shares))
    kv_head = jax.lax.div(head, jnp.int32(operands.queries.shape[1] // operands.keys.shape[1]))
    # Tiles are dealt out in turn, since only the first ones may be filled.
    first = operands.key_tiles.first[batch, row] + share
    count = jax.lax.div(operands.key_tiles.stop[batch, row] - first + shares - 1, jnp.int32(shares))
    rows = (batch, head, pl.ds(row * TILE, TILE))
    buffers = shared.keys.shape[0]

    def fetch(turn: Index, buffer: Index) -> None:
        @pl.when(turn < count)
        def _() -> None:
            span = pl.ds((first + turn * shares) * TILE, TILE)
            arrived = shared.arrived.at[buffer]
            plgpu.copy_gmem_to_smem(operands.keys.at[batch, kv_head, span], shared.keys.at[buffer], arrived)
            plgpu.copy_gmem_to_smem(operands.values.at[batch, kv_head, span], shared.values.at[buffer], arrived)
            if operands.addend is not None and shared.addend is not None:
                _, heads, length, _ = operands.addend.shape
                height = min(length, TILE)
                tile = operands.addend.at[batch, head if heads > 1 else 0, pl.ds(row * height, height), span]
                plgpu.copy_gmem_to_smem(tile, shared.addend.at[buffer, pl.ds(0, height)], arrived)

    for buffer in range(buffers):
        fetch(jnp.int32(buffer), jnp.int32(buffer))
    queries = stored_pieces(_load_tile(operands.queries.at[rows]), shared.queries)
    query_tokens = _load_tokens(operands.query_tokens, batch, row, 0)

    def visit(turn: Index, running: _Running) -> _Running:
        buffer = jax.lax.rem(turn, jnp.int32(buffers))
        key_tokens = _load_tokens(operands.key_tokens, batch, first + turn * shares, 1)
        plgpu.barrier_wait(shared.arrived.at[buffer])
        logits = product(queries, [piece.transpose((1, 0)) for piece in _as_pieces(shared.keys.at[buffer], shared)])
        if mask is not None:
            logits = jnp.where(visible(within_segments(mask), query_tokens, key_tokens), logits, -jnp.inf)
        if shared.addend is not None:
            addend = _load_tile(shared.addend.at[buffer])
            logits = jnp.where(addend == -jnp.inf, addend, logits + addend)
            # The reads must be over before the next copy lands.
            plgpu.commit_smem()
        values = _as_pieces(shared.values.at[buffer], shared)
        if shared.pieces is not None:
            fetch(turn + buffers, buffer)
        running = _absorb(running, logits, values, operands.values.dtype)
        if shared.pieces is None:
            fetch(turn + buffers, buffer)
        return running

    head_dim = output.shape[-1]
    whole = jax.lax.fori_loop(jnp.int32(0), count, visit, _before_any_key(head_dim))
    total = jnp.where(whole.total == 0, 1.0, whole.total)
    output[share, *rows] = whole.weighted / _spread(total, 0, head_dim)
    log_total[share, *rows] = whole.shift + jnp.log(total)


def _interpreter() -> Any:
    """The interpreter's settings on the CPU, and None where the kernel compiles."""
    if not platform.current().interprets_kernels:
        return None
    # JAX has no public name for this yet.
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams(detect_races=True)


def attend_tiles(
    operands: Operands, mask: Mask | None = None, shares: int = 1
) -> tuple[Float[Array, "shares batch heads queries head_dim"], Float[Array, "shares batch heads queries"]]:
    """The output and the log of the softmax's denominator, over each of `shares` parts of the keys.

    A `mask` is evaluated on the operands' tokens.
    """
    shape = (shares, *operands.queries.shape)
    _, batch, heads, length, _ = shape
    return plgpu.kernel(
        functools.partial(_kernel, mask),
        out_type=(jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape[:-1], jnp.float32)),
        scratch_types=[_shared_memory(operands)],
        grid=(batch, heads, length // TILE * shares),
        grid_names=("batch", "head", "task"),
        # Under the default, warpgroup semantics, `~` in a mask fails to lower.
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=_interpreter(),
        kernel_name="attend_tiles",
    )(operands)
