"""Masks as elementwise predicates, so that one definition serves a whole matrix, a tile and a kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ...configs import masks
from ...configs.masks import Mask
from ..checks import Unchecked
from ..tokens import Tokens


@functools.singledispatch
def visible(mask: Mask, query: Tokens, key: Tokens) -> Bool[Array, "*tile"] | bool:
    """Whether each query sees each key. Their arrays broadcast against each other."""
    raise TypeError(f"{type(mask).__name__} has no predicate; add one with @decodax.visible.register")


def _in_reach(mask: Mask, query: Tokens, key: Tokens) -> Any:
    """Whether each key lies within the mask's lookback and lookahead, which is all that the simplest masks ask."""
    behind = True if mask.lookback is None else key.position >= query.position - mask.lookback
    ahead = True if mask.lookahead is None else key.position <= query.position + mask.lookahead
    return behind & ahead


for _kind in (masks.Bidirectional, masks.Causal, masks.SlidingWindow, masks.BidirectionalWindow):
    visible.register(_kind, _in_reach)


@visible.register
def _chunked(mask: masks.Chunked, query: Tokens, key: Tokens) -> Any:
    return (key.position <= query.position) & (key.position >= query.position - query.position % mask.size)


@visible.register
def _prefix_lm(mask: masks.PrefixLM, query: Tokens, key: Tokens) -> Any:
    length = query.prefix_length if mask.length is None else mask.length
    if length is None:
        raise ValueError("PrefixLM() needs prefix_lengths= in the call, or a fixed length")
    return (key.position <= query.position) | (key.position < length)


@visible.register
def _key_padding(mask: masks.KeyPadding, query: Tokens, key: Tokens) -> Any:
    return key.segment != 0


@visible.register
def _same_segment(mask: masks.SameSegment, query: Tokens, key: Tokens) -> Any:
    return key.segment == query.segment


@visible.register
def _function(mask: masks.MaskFunction, query: Tokens, key: Tokens) -> Any:
    # Caches and tile skipping trust the declared bounds, so every path enforces them.
    return mask.function(query, key) & _in_reach(mask, query, key)


@visible.register
def _and(mask: masks.And, query: Tokens, key: Tokens) -> Any:
    return visible(mask.left, query, key) & visible(mask.right, query, key)


@visible.register
def _or(mask: masks.Or, query: Tokens, key: Tokens) -> Any:
    return visible(mask.left, query, key) | visible(mask.right, query, key)


def within_segments(mask: Mask) -> Mask:
    """The mask as attention applies it: never into padding or another packed sequence."""
    return mask & masks.KeyPadding() & masks.SameSegment()


def dense_mask(mask: Mask, queries: Tokens, keys: Tokens | None = None) -> Bool[Array, "batch 1 target source"]:
    """The mask written out, True where visible. Without `keys`, the queries attend to themselves."""
    keys = queries if keys is None else keys
    rows = jax.tree.map(lambda array: array[:, None, :, None], queries)
    columns = jax.tree.map(lambda array: array[:, None, None, :], keys)
    shape = jnp.broadcast_shapes(rows.position.shape, columns.position.shape)
    return jnp.broadcast_to(visible(mask, rows, columns), shape)


def mask_to_bias(mask: Bool[ArrayLike, "*shape"] | Unchecked, dtype: DTypeLike = jnp.float32) -> Float[Array, "*shape"]:
    """An additive bias: 0 where visible.

    Hidden keys get half the dtype's lowest value, so a fully hidden row gives no NaN, even after adding two biases.
    """
    hidden = jnp.asarray(float(jnp.finfo(dtype).min) / 2, dtype)
    return jnp.where(jnp.asarray(mask), jnp.zeros((), dtype), hidden)


def expand_padding(
    real: Bool[ArrayLike, "batch source"] | Int[ArrayLike, "batch source"] | Unchecked, target_length: int | None = None
) -> Bool[Array, "batch 1 target source"]:
    """Repeats a padding mask (true or non-zero for real tokens) for each query; by default, one for each key."""
    real = jnp.asarray(real) != 0
    batch, source = real.shape
    shape = (batch, 1, source if target_length is None else target_length, source)
    return jnp.broadcast_to(real[:, None, None, :], shape)
