"""Draws a token a row under temperature, top-k, top-p and min-p, in a few passes over the scores and no sort."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key

from ...layers.kernels.groups import grouped
from ..control import if_needed, repeat_while
from ..processors.protocol import Scores
from ..top_k import row_sum
from .thresholds import Rank, above, nucleus_edge, top_k_threshold

# At top_p=0.9, a row fails so many draws less than once in 100,000 steps.
_QUICK_DRAWS = 4


class Filters(struct.PyTreeNode):
    """`Sampling`'s numbers for each row."""

    temperature: Float[Array, " rows"]
    top_k: Int[Array, " rows"]
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]


class _Round(NamedTuple):
    """Each row's latest token with its weight, each group's mass above that, and whether the row must draw again."""

    turn: Any
    drawn: Rank
    masses: Any
    pending: Any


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
    A row that keeps failing has its kept tokens worked out, and draws once among those.
    """
    rows, vocab_size = scores.shape
    scores = grouped(scores)
    best = best[:, :, None]
    greedy = filters.temperature == 0
    _, count, size = scores.shape
    weights = jnp.where(scores == best, 1, jnp.exp((scores - best) / filters.temperature[:, None, None]))
    cut = top_k_threshold(weights, jnp.where(live & (filters.top_k < vocab_size), filters.top_k, 0))
    allowed = filters.top_p * row_sum(jnp.where(weights >= cut[:, None, None], weights, 0))
    ids = jnp.arange(count * size).reshape(1, count, size)
    inputs = jnp.arange(rows)

    def masses_above(rank: Rank) -> Float[Array, "rows groups"]:
        return above(rank, weights, ids).sum(axis=2)

    def propose(last: _Round) -> _Round:
        uniform = jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, last.turn), (2,), jnp.float32))(keys)
        uniform = jnp.where(greedy[:, None], 0, uniform)
        group = _invert(last.masses, uniform[:, 0])
        member = _invert(above(last.drawn, weights[inputs, group], ids[0, group]), uniform[:, 1])
        drawn = Rank(weights[inputs, group, member], jnp.where(last.pending, group * size + member, last.drawn.token))
        masses = masses_above(drawn)
        total = masses.sum(axis=1)
        fails = (total >= allowed) & (total > 0) & (filters.top_p < 1) & ~greedy
        return _Round(last.turn + 1, drawn, masses, last.pending & fails)

    floor = Rank(jnp.maximum(cut, filters.min_p), jnp.full(rows, -1, jnp.int32))
    start = _Round(jnp.int32(0), floor, masses_above(floor), live)
    last = repeat_while(
        lambda last: last.pending.any() & (last.turn < _QUICK_DRAWS), propose, start, at_most=_QUICK_DRAWS
    )

    def from_nucleus(tokens: Int[Array, " rows"]) -> Int[Array, " rows"]:
        edge = nucleus_edge(weights, allowed, last.pending)
        final = propose(last._replace(drawn=edge, masses=masses_above(edge)))
        return jnp.where(last.pending, final.drawn.token, tokens)

    return jnp.clip(if_needed(last.pending.any(), from_nucleus, last.drawn.token), 0, vocab_size - 1)
