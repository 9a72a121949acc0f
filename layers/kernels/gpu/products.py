"""Products of tiles on Hopper's tensor cores, which have no float32 type.

A float32 tile is the sum of three bfloat16 pieces. The six largest of the nine products of two tiles' pieces give
their product to float32's precision.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

# The rows of one wgmma instruction, and the 16-bit elements in one swizzled row of shared memory.
TILE = 64
PIECES = 3
_SWIZZLE_BYTES = 128

Ref = Any


def shared_tiles(count: int, width: int, dtype: Any) -> Ref:
    """Shared memory for `count` tiles, in the layout that wgmma reads."""
    tiling = plgpu.TilingTransform((8, _SWIZZLE_BYTES // jnp.dtype(dtype).itemsize))  # pyright: ignore[reportAbstractUsage]
    swizzle = plgpu.SwizzleTransform(_SWIZZLE_BYTES)  # pyright: ignore[reportAbstractUsage]
    return plgpu.SMEM((count, TILE, width), dtype, transforms=(tiling, swizzle))


def in_whole_tiles(array: Array, axes: int) -> Array:
    """Zeros up to whole tiles on the last `axes` axes. They add nothing to a logit, and segment 0 is padding."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - axes) + [(0, -size % TILE) for size in array.shape[-axes:]])


def pieces_of(tile: Float[Array, "tile width"]) -> list[Float[Array, "tile width"]]:
    """16-bit tiles that add up to this one, the largest first."""
    if tile.dtype != jnp.float32:
        return [tile]
    pieces = []
    for _ in range(PIECES):
        pieces.append(tile.astype(jnp.bfloat16))
        tile -= pieces[-1].astype(jnp.float32)
    return pieces


def stored_pieces(tile: Float[Array, "tile width"], shared: Ref) -> list[Ref]:
    """Writes a tile's pieces to shared memory, and gives their places there."""
    pieces = pieces_of(tile)
    for index, piece in enumerate(pieces):
        shared[index] = piece
    plgpu.commit_smem()
    return [shared.at[index] for index in range(len(pieces))]


def product(left: Sequence[Ref], right: Sequence[Ref]) -> Float[Array, "tile width"]:
    """The float32 product of two tiles, given as their pieces."""

    def multiply(total: Ref) -> Array:
        # The smallest terms go first, or rounding would lose them.
        for order in reversed(range(len(left))):
            for index in range(order + 1):
                plgpu.wgmma(total, left[index], right[order - index])
        return total[...]

    return pl.run_scoped(multiply, plgpu.ACC((TILE, right[0].shape[1]), jnp.float32))
