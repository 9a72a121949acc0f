"""Attention's forward pass for long inputs. The kernel evaluates the mask itself, so memory is linear in the length."""

import jax
import jax.numpy as jnp

from ....configs.masks import Mask
from ...attention.blockwise import Attended
from ...attention.dense import Keys, Pattern, Queries
from ...attention.tiles import tiles_in_reach
from ...tokens import Tokens
from .. import platform
from . import cached
from .attention import WIDEST_HEAD, KeyTiles, Operands, attend_tiles
from .products import TILE, in_whole_tiles

_WAY_OUT = 'use backend="blockwise"'


def _key_tiles(queries: Tokens, keys: Tokens, mask: Mask) -> KeyTiles:
    rows = jax.tree.map(lambda array: array.reshape(len(array), -1, 1, TILE), queries)
    columns = jax.tree.map(lambda array: array.reshape(len(array), 1, -1, TILE), keys)
    return KeyTiles.spanning(tiles_in_reach(rows, columns, mask))


def _operands(queries: Queries, keys: Keys, mask: Mask) -> Operands:
    query_tokens = jax.tree.map(lambda array: in_whole_tiles(array.astype(jnp.int32), 1), queries.tokens)
    key_tokens = jax.tree.map(lambda array: in_whole_tiles(array.astype(jnp.int32), 1), keys.tokens)
    return Operands(
        queries=in_whole_tiles(jax.lax.collapse(queries.vectors, 1, 3), 2),
        keys=in_whole_tiles(keys.keys, 2),
        values=in_whole_tiles(keys.values, 2),
        key_tiles=_key_tiles(query_tokens, key_tokens, mask),
        query_tokens=query_tokens,
        key_tokens=key_tokens,
    )


def check(queries: Queries, keys: Keys, pattern: Pattern) -> None:
    """Raises unless the kernel can run here, on these."""
    if pattern.bias is not None and (size := cached.table_size(queries, keys, pattern)) > cached.LARGEST_TABLE:
        raise ValueError(
            f'backend="pallas" takes a bias for up to {cached.LARGEST_TABLE:,} logits, got {size:,}; {_WAY_OUT}'
        )
    if pattern.drops:
        raise ValueError(f'backend="pallas" has no attention dropout, got a rate of {pattern.dropout_rate}; {_WAY_OUT}')
    dtypes = [array.dtype.name for array in (queries.vectors, keys.keys, keys.values)]
    if len(set(dtypes)) > 1 or dtypes[0] not in WIDEST_HEAD:
        raise ValueError(
            f'backend="pallas" needs queries, keys and values to share a dtype among {list(WIDEST_HEAD)}, '
            f"got {dtypes}; {_WAY_OUT}"
        )
    head_dim = queries.vectors.shape[-1]
    widest = WIDEST_HEAD[dtypes[0]]
    if head_dim > widest:
        raise ValueError(f'backend="pallas" takes a head_dim up to {widest} in {dtypes[0]}, got {head_dim}; {_WAY_OUT}')
    if lack := platform.what_pallas_lacks():
        raise ValueError(f'backend="pallas" needs {lack}; {_WAY_OUT}')


def flash_forward(queries: Queries, keys: Keys, pattern: Pattern) -> Attended:
    """A `blockwise.Forward` for keys without a lineage."""
    check(queries, keys, pattern)
    if pattern.bias is not None or queries.length == 1:
        attended = cached.attend_in_kernel(queries, keys, pattern)
        return Attended(attended.output(), attended.log_total())
    [output], [log_total] = attend_tiles(_operands(queries, keys, pattern.mask), pattern.mask)
    *leading, target, head_dim = queries.vectors.shape
    return Attended(
        output=output[:, :, :target, :head_dim].reshape(queries.vectors.shape),
        log_total=log_total[:, :, :target].reshape(*leading, target, 1),
    )
