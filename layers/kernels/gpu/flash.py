"""Attention's forward pass for long inputs. The kernel evaluates the mask itself, so memory is linear in the length."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ....configs.masks import Mask
from ...attention.blockwise import Attended
from ...attention.dense import Keys, Pattern, Queries
from ...attention.tiles import tiles_in_reach
from ...tokens import Tokens
from .. import platform
from .attention import WIDEST_HEAD, KeyTiles, Operands, attend_tiles
from .products import TILE

_WAY_OUT = 'use backend="blockwise"'


def _key_tiles(queries: Tokens, keys: Tokens, mask: Mask) -> KeyTiles:
    rows = jax.tree.map(lambda array: array.reshape(len(array), -1, 1, TILE), queries)
    columns = jax.tree.map(lambda array: array.reshape(len(array), 1, -1, TILE), keys)
    return KeyTiles.spanning(tiles_in_reach(rows, columns, mask))


def _padded(array: Array, axes: int) -> Array:
    """Zeros up to whole tiles on the last `axes` axes. They add nothing to a logit, and segment 0 is padding."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - axes) + [(0, -size % TILE) for size in array.shape[-axes:]])


def _operands(queries: Queries, keys: Keys, mask: Mask) -> Operands:
    query_tokens = jax.tree.map(lambda array: _padded(array.astype(jnp.int32), 1), queries.tokens)
    key_tokens = jax.tree.map(lambda array: _padded(array.astype(jnp.int32), 1), keys.tokens)
    return Operands(
        queries=_padded(jax.lax.collapse(queries.vectors, 1, 3), 2),
        keys=_padded(keys.keys, 2),
        values=_padded(keys.values, 2),
        key_tiles=_key_tiles(query_tokens, key_tokens, mask),
        query_tokens=query_tokens,
        key_tokens=key_tokens,
    )


def _check(queries: Queries, keys: Keys, pattern: Pattern) -> None:
    if pattern.bias is not None:
        raise ValueError(f'backend="pallas" takes no attention bias, got a {type(pattern.bias).__name__}; {_WAY_OUT}')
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
    _check(queries, keys, pattern)
    [output], [log_total] = attend_tiles(_operands(queries, keys, pattern.mask), pattern.mask)
    *leading, target, head_dim = queries.vectors.shape
    return Attended(
        output=output[:, :, :target, :head_dim].reshape(queries.vectors.shape),
        log_total=log_total[:, :, :target].reshape(*leading, target, 1),
    )
