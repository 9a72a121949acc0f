"""Draws a token a row under temperature, top-k, top-p and min-p, in a few passes over the scores and no sort."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key

from ...layers.kernels.groups import grouped
from ..processors.protocol import Scores
from ..top_k import row_sum

Weights = Float[Array, "rows groups group"]


class Filters(struct.PyTreeNode):
    """`Sampling`'s numbers for each row."""

    temperature: Float[Array, " rows"]
    top_k: Int[Array, " rows"]
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]


class _Round(NamedTuple):
    """Each row's latest token and its weight, each group's mass above that, and whether the row must draw again."""

    turn: Any
    level: Any
    token: Any
    masses: Any
    pending: Any


def _kth_largest(weights: Weights, k: Int[Array, " rows"]) -> Float[Array, " rows"]:
    """A threshold that the k largest weights reach, and no smaller one; 0 where k is.

    It bisects the bits of the weights, whose order is theirs.
    """

    def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        count = row_sum((weights >= middle.view(jnp.float32)[:, None, None]).astype(jnp.float32))
        return jnp.where(count >= k, middle, low), jnp.where(count == k, middle, jnp.where(count < k, middle, high))

    start = (jnp.zeros_like(k), jnp.where(k > 0, jnp.float32(1).view(jnp.int32) + 1, 0))
    return jax.lax.while_loop(lambda bounds: (bounds[1] - bounds[0] > 1).any(), narrow, start)[0].view(jnp.float32)


def _invert(masses: Float[Array, "rows count"], uniform: Float[Array, " rows"]) -> Int[Array, " rows"]:
    """An index in proportion to its mass. Rounding cannot make it one of mass 0."""
    reached = jnp.where(masses > 0, jnp.cumsum(masses, axis=1), -1)
    return (reached >= uniform[:, None] * reached.max(axis=1, keepdims=True)).argmax(axis=1).astype(jnp.int32)


def draw(
    scores: Scores,
    best: Float[Array, "rows 1"],
    filters: Filters,
    keys: Key[Array, " rows"],
    live: Bool[Array, " rows"],
) -> Int[Array, " rows"]:
    """A token for each row, of which `best` is the largest score.

    Top-p keeps a token if those ranked above it hold less than p. So a token is drawn without that filter, and while
    it fails the test, another is drawn from among those above it. Each round leaves the kept tokens in proportion.
    """
    rows, vocab_size = scores.shape
    scores = grouped(scores)
    best = best[:, :, None]
    greedy = filters.temperature == 0
    _, count, size = scores.shape
    weights = jnp.where(scores == best, 1, jnp.exp((scores - best) / filters.temperature[:, None, None]))
    cut = _kth_largest(weights, jnp.where(live & (filters.top_k < vocab_size), filters.top_k, 0))
    allowed = filters.top_p * row_sum(jnp.where(weights >= cut[:, None, None], weights, 0))
    ids = jnp.arange(count * size).reshape(1, count, size)
    inputs = jnp.arange(rows)

    def above(weights: Array, ids: Array, level: Array, token: Array) -> Array:
        """As in transformers, the later of two equal tokens ranks higher."""
        level = level.reshape(rows, *[1] * (weights.ndim - 1))
        token = token.reshape(level.shape)
        return jnp.where((weights > level) | ((weights == level) & (ids > token)), weights, 0)

    def propose(last: _Round) -> _Round:
        uniform = jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, last.turn), (2,), jnp.float32))(keys)
        uniform = jnp.where(greedy[:, None], 0, uniform)
        group = _invert(last.masses, uniform[:, 0])
        member = _invert(above(weights[inputs, group], ids[0, group], last.level, last.token), uniform[:, 1])
        level = weights[inputs, group, member]
        token = jnp.where(last.pending, group * size + member, last.token)
        masses = above(weights, ids, level, token).sum(axis=2)
        total = masses.sum(axis=1)
        fails = (total >= allowed) & (total > 0) & (filters.top_p < 1) & ~greedy
        return _Round(last.turn + 1, level, token, masses, last.pending & fails)

    floor = jnp.maximum(cut, filters.min_p)
    none = jnp.full(rows, -1, jnp.int32)
    start = _Round(jnp.int32(0), floor, none, above(weights, ids, floor, none).sum(axis=2), live)
    token = jax.lax.while_loop(lambda last: last.pending.any(), propose, start).token
    return jnp.clip(token, 0, vocab_size - 1)
