"""Attention through an `AttentionCache` that stays one batched operation under `jax.vmap`.

A function that is written for one sequence is mapped over an input's beams, which share a cache, and then over the
inputs. Mapping the operations one by one would give each beam a copy of the cache. So the mapped axis joins the rows.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int

from ...configs.masks import Mask
from ..cache.keys import Stored
from ..cache.standalone import AttentionCache
from ..tokens import Tokens
from . import backends
from .dense import Keys, Pattern, Queries


class Projected(NamedTuple):
    """One call's scaled queries, keys and values, all of one type, and how many tokens of each row are real."""

    query: Float[Array, "rows length heads head_dim"]
    key: Float[Array, "rows length kv_heads head_dim"]
    value: Float[Array, "rows length kv_heads head_dim"]
    lengths: Int[Array, " rows"]

    def tokens(self, offset: Int[Array, " rows"] | int = 0) -> Tokens:
        """Where the tokens stand, after `offset` earlier ones."""
        return Tokens.of(*self.query.shape[:2], lengths=self.lengths, offset=offset)

    def impossible(self) -> Bool[Array, " rows"]:
        """The rows whose length does not fit their width."""
        return (self.lengths < 0) | (self.lengths > self.query.shape[1])

    def stored(self, batch: int) -> Stored:
        """The keys and values, with the rows of each of `batch` inputs side by side."""
        shape = (batch, -1, *self.key.shape[2:])
        return Stored.of(self.key.reshape(shape), self.value.reshape(shape), self.key.dtype)

    def attend(
        self, parts: list[Keys], tokens: Tokens, mask: Mask, faults: Bool[Array, " rows"], searching: bool = False
    ) -> Float[Array, "rows length heads head_dim"]:
        """The queries' attention over `parts`, and NaN in the rows with faults."""
        batch = len(parts[0].values)
        _, _, heads, head_dim = self.query.shape
        kv_heads = self.key.shape[2]
        # The beams of an input share its keys, so they attend as that input's queries.
        grouped = self.query.reshape(batch, -1, kv_heads, heads // kv_heads, head_dim)
        queries = Queries.of(grouped, tokens.regroup(batch))
        attended = backends.attend(queries, parts, Pattern(mask), searching=searching)
        return jnp.where(faults[:, None, None, None], jnp.nan, attended.output_by_token().reshape(self.query.shape))


@custom_vmap
def _extend_and_attend(
    new: Projected, cache: AttentionCache
) -> tuple[Float[Array, "rows length heads head_dim"], AttentionCache]:
    if len(new.query) != cache.rows:
        # One sequence of many. This is traced for its shapes, and runs only if no vmap brings the others.
        return jnp.full(new.query.shape, jnp.nan, jnp.float32), cache.replace(spoilt=jnp.ones_like(cache.spoilt))
    tokens = new.tokens(offset=cache.held)
    faults = cache.faults(new.lengths) | new.impossible()
    cache, parts = cache.extend(new.stored(cache.batch_size), tokens, faults)
    searching = cache.in_search and new.query.shape[1] == 1
    return new.attend(parts, tokens, cache.mask, cache.spoilt, searching), cache


def _merge_into_rows(tree: Any, mapped: Any, size: int) -> Any:
    """Joins the mapped axis with each leaf's leading one. A leaf that is not `mapped` is repeated."""

    def merge(leaf: Array, is_mapped: bool) -> Array:
        return jax.lax.collapse(leaf if is_mapped else jnp.broadcast_to(leaf, (size, *leaf.shape)), 0, 2)

    return jax.tree.map(merge, tree, mapped)


def _split_from_rows(tree: Any, size: int) -> Any:
    return jax.tree.map(lambda leaf: leaf.reshape(size, len(leaf) // size, *leaf.shape[1:]), tree)


@_extend_and_attend.def_vmap
def _map_over_beams_or_inputs(size: int, mapped: list[Any], new: Projected, cache: AttentionCache) -> tuple[Any, Any]:
    """The results under a vmap of `size`, and which of them have its axis."""
    new_mapped, cache_mapped = mapped
    new = _merge_into_rows(new, new_mapped, size)
    over_beams = cache.in_search and not any(jax.tree.leaves(cache_mapped)) and len(new.query) == cache.rows
    if not over_beams:
        cache = _merge_into_rows(cache, cache_mapped, size)
    if len(new.query) != cache.rows:
        raise ValueError(
            f"the cache has {cache.rows // size} beams, but the function for one sequence is mapped over {size}; "
            "map it over the beams, with in_axes=None for the cache"
        )
    output, cache = _extend_and_attend(new, cache)
    if not over_beams:
        cache = _split_from_rows(cache, size)
    return (_split_from_rows(output, size), cache), (True, jax.tree.map(lambda _: not over_beams, cache))


@jax.jit
def _output_and_changes(new: Projected, cache: AttentionCache) -> tuple[Array, AttentionCache]:
    """`_extend_and_attend`, but in a search the cache comes back without its prompt's keys and values."""
    output, cache = _extend_and_attend(new, cache)
    if cache.in_search:
        cache = cache.replace(stored=cache.stored.replace(prompt=None))
    return output, cache


def extend_and_attend(
    new: Projected, cache: AttentionCache
) -> tuple[Float[Array, "rows length heads head_dim"], AttentionCache]:
    """The queries' attention, and the cache with the new keys and values in it."""
    output, extended = _output_and_changes(new, cache)
    if not cache.in_search:
        return output, extended
    # A search only reads the prompt. When the very same arrays come back, a loop or a scan does not copy them.
    return output, extended.replace(stored=extended.stored.replace(prompt=cache.stored.prompt))
