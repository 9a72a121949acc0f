"""`attend`: our attention and cache as one function, for an attention layer that we did not write."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from ...configs.masks import Causal, Mask
from ..cache.standalone import AttentionCache
from ..checks import Unchecked, concrete, describe, row_lengths
from .mapping import Projected, extend_and_attend


def _check_vectors(query: Array, key: Array, value: Array) -> None:
    fits = (
        2 <= query.ndim == key.ndim <= 4
        and key.shape == value.shape
        and key.shape[:-2] == query.shape[:-2]
        and key.shape[-1] == query.shape[-1]
        and all(array.size and jnp.issubdtype(array.dtype, jnp.floating) for array in (query, key, value))
    )
    if not fits:
        raise ValueError(
            "attend takes floats [rows, length, heads, head_dim], or one sequence's without the first one or two axes, "
            f"that differ only in the query's heads; got {describe(query)}, {describe(key)} and {describe(value)}"
        )
    if query.shape[-2] % key.shape[-2]:
        raise ValueError(f"the {query.shape[-2]} query heads must be a multiple of the {key.shape[-2]} KV heads")


def _check_cache(cache: AttentionCache, new: Projected, mask: Mask | None) -> None:
    rows, length, kv_heads, head_dim = new.key.shape
    if mask not in (None, cache.mask):
        raise ValueError(f"the cache was created for {cache.mask}, got mask={mask}; pass it to AttentionCache.create")
    if cache.held.ndim != 1:
        raise ValueError(f"the cache is a stack of {list(cache.held.shape[:-1])} caches; scan over them, or index them")
    _, cached_heads, _, cached_dim = cache.stored.prompt.values.shape
    if (kv_heads, head_dim) != (cached_heads, cached_dim):
        raise ValueError(f"the cache has {cached_heads} KV heads of width {cached_dim}, got {kv_heads} of {head_dim}")
    if cache.table.has_beams and length != 1:
        raise ValueError(f"a cache that is forked into beams takes 1 token a step, got {length}")
    if rows == cache.rows:
        # Inside our own jit, a concrete fault could not raise.
        cache.faults(new.lengths)
        return
    may_be_one_beam = rows == cache.batch_size == 1 and any(concrete(array) is None for array in new)
    if not may_be_one_beam:
        raise ValueError(f"the cache takes {cache.rows} rows of queries, one for each input or beam, got {rows}")


def _in_four_axes(array: Array) -> Float[Array, "rows length heads head_dim"]:
    return jnp.expand_dims(array, tuple(range(4 - array.ndim)))


def _without_padding(new: Projected) -> Projected:
    """Zeros in place of whatever lies under padding, because a weight of 0 does not hide a NaN."""
    real = new.tokens().real[:, :, None, None]
    return Projected(
        query=jnp.where(real, new.query, 0),
        key=jnp.where(real, new.key, 0),
        value=jnp.where(real, new.value, 0),
        lengths=new.lengths,
    )


def attend(
    query: Float[ArrayLike, "*tokens heads head_dim"] | Unchecked,
    key: Float[ArrayLike, "*tokens kv_heads head_dim"] | Unchecked,
    value: Float[ArrayLike, "*tokens kv_heads head_dim"] | Unchecked,
    cache: AttentionCache | None,
    lengths: Int[ArrayLike, " rows"] | Unchecked | None = None,
    scale: Float[ArrayLike, ""] | Unchecked | None = None,
    *,
    mask: Mask | None = None,
) -> tuple[Float[Array, "*tokens heads head_dim"], AttentionCache | None]:
    """Stores the new keys and values, and attends over all that the cache then holds.

    A full cache or a misuse raises where it is concrete. Under jit, it makes that row's outputs NaN from then on.

    >>> cache = AttentionCache.create(max_length=64, num_kv_heads=2, head_dim=16)
    >>> output, cache = attend(query, key, value, cache)

    Args:
        query: `[rows, length, heads, head_dim]`. One sequence may be `[length, heads, head_dim]`, and one token
            `[heads, head_dim]`. Query head `h` reads KV head `h // (heads // kv_heads)`.
        key: Like the query, with its own number of heads, and with any rotary positions applied.
        value: Like the key.
        cache: None for a full pass, which has gradients.
        lengths: How many tokens of each right-padded row are real. One row may give a number. Outputs under
            padding are zero.
        scale: Multiplies the logits. None is 1 / sqrt(head_dim).
        mask: For a full pass, where None is `Causal()`. With a cache, it can only be the cache's own.

    Returns:
        The output, in the query's shape and type, and the new cache.
    """
    query, key, value = map(jnp.asarray, (query, key, value))
    _check_vectors(query, key, value)
    if scale is None:
        scale = query.shape[-1] ** -0.5
    scale = jnp.asarray(scale, jnp.float32)
    if scale.ndim:
        raise ValueError(f"scale must be one number, got {describe(scale)}; multiply the query by anything else")
    if lengths is not None and jnp.asarray(lengths).ndim == 0 and query.shape[:-3] in ((), (1,)):
        lengths = jnp.asarray(lengths)[None]
    dtype = jnp.result_type(query, key, value) if cache is None else cache.stored.prompt.values.dtype
    scaled = _in_four_axes(query * scale)
    new = Projected(
        query=scaled.astype(dtype),
        key=_in_four_axes(key).astype(dtype),
        value=_in_four_axes(value).astype(dtype),
        lengths=row_lengths(lengths, *scaled.shape[:2]),
    )
    if lengths is not None:
        new = _without_padding(new)
    if cache is None:
        tokens = new.tokens()
        output = new.attend([new.stored(len(scaled)).at(tokens)], tokens, mask or Causal(), new.impossible())
    else:
        _check_cache(cache, new, mask)
        output, cache = extend_and_attend(new, cache)
    return output.reshape(query.shape).astype(query.dtype), cache
