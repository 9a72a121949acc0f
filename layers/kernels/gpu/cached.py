"""Attention over a part of the cache, in place. It reads the filled tiles once for all the beams and grouped heads.

The mask, the lineage and the bias are written out by their own definitions, as one table that all the layers share.
A cache whose cells or heads are not a multiple of 64 is padded, which copies it.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...attention.dense import Keys, Partial, Pattern, Queries
from ...attention.sparse import visible_cells
from .attention import KeyTiles, Operands, attend_tiles
from .products import TILE, in_whole_tiles

LARGEST_TABLE = 2**27
# With fewer warpgroups than this, a GPU has idle cores, so several share each query's keys.
_ENOUGH_WARPGROUPS = 256
_MOST_SHARES = 8


def table_size(queries: Queries, keys: Keys, pattern: Pattern) -> int:
    """How many entries the table of the mask and the bias has."""
    batch, kv_heads, group, target, _ = queries.vectors.shape
    return batch * (1 if pattern.bias is None else kv_heads) * group * target * keys.length


def _bias(queries: Queries, keys: Keys, pattern: Pattern) -> Float[Array, "#batch #kv_heads #group #target #cells"]:
    if pattern.bias is None:
        return jnp.zeros((1, 1, 1, 1, 1), jnp.float32)
    bias = pattern.bias.values(queries.tokens, keys.tokens).astype(jnp.float32)
    # Wide beams have one token for each step's run of cells.
    bias = jnp.repeat(bias, keys.length // bias.shape[3], axis=3)
    heads = (1, 1) if bias.shape[1] == 1 else queries.vectors.shape[1:3]
    return bias.reshape(len(bias), *heads, *bias.shape[2:])


def _operands(queries: Queries, keys: Keys, pattern: Pattern) -> Operands:
    batch, _, group, target, _ = queries.vectors.shape
    visible = visible_cells(queries, keys, pattern)[:, None]
    visible = jnp.broadcast_to(visible, (batch, group, target, keys.length))
    addend = jnp.where(visible[:, None], _bias(queries, keys, pattern), -jnp.inf)
    visible = in_whole_tiles(jax.lax.collapse(visible, 1, 3), 2)
    _, rows, cells = visible.shape
    # Fewer rows than a tile's are copied into it eight at a time.
    height = -(-group * target // 8) * 8 if rows == TILE else rows
    spare = ((0, 0), (0, 0), (0, height - group * target), (0, cells - keys.length))
    return Operands(
        queries=in_whole_tiles(jax.lax.collapse(queries.vectors, 2, 4), 2),
        keys=in_whole_tiles(keys.keys, 2),
        values=in_whole_tiles(keys.values, 2),
        key_tiles=KeyTiles.spanning(visible.reshape(batch, rows // TILE, TILE, -1, TILE).any(axis=(2, 4))),
        addend=jnp.pad(jax.lax.collapse(addend, 2, 4), spare, constant_values=-jnp.inf),
    )


def attend_in_kernel(queries: Queries, keys: Keys, pattern: Pattern) -> Partial:
    """The result of `attend_densely` or `attend_by_index`."""
    operands = _operands(queries, keys, pattern)
    batch, kv_heads, group, target, head_dim = queries.vectors.shape
    warpgroups = kv_heads * operands.key_tiles.first.size
    shares = max(1, min(_ENOUGH_WARPGROUPS // warpgroups, keys.length // (2 * TILE), _MOST_SHARES))
    outputs, log_totals = attend_tiles(operands, shares=shares)
    outputs = outputs[..., :head_dim]

    def unpadded(array: Array) -> Array:
        return array[:, :, : group * target].reshape(batch, kv_heads, group, target, -1)

    partials = [Partial.of(unpadded(outputs[share]), unpadded(log_totals[share])) for share in range(shares)]
    return functools.reduce(Partial.merge, partials)
