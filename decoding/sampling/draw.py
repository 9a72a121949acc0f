"""Draws a token a row under temperature, top-k, top-p and min-p, in a few passes over the scores and no sort."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from ..processors.protocol import Scores
from ..settings import Filters
from ..top_k import grouped, row_sum

Weights = Float[Array, "rows groups group"]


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
    """`best` is each row's largest score.

    Top-p keeps a token if those ranked above it hold less than p. So a token is drawn without that filter, and while
    it fails the test, another is drawn from among those above it. Each round leaves the kept tokens in proportion.
    """
    rows, vocab_size = scores.shape
    scores, best, greedy = grouped(scores), best[:, :, None], filters.temperature == 0
    _, count, size = scores.shape
    weights = jnp.where(scores == best, 1, jnp.exp((scores - best) / filters.temperature[:, None, None]))
    cut = _kth_largest(weights, jnp.where(live & (filters.top_k < vocab_size), filters.top_k, 0))
    allowed = filters.top_p * row_sum(jnp.where(weights >= cut[:, None, None], weights, 0))
    ids, inputs = jnp.arange(count * size).reshape(1, count, size), jnp.arange(rows)

    def above(weights: Array, ids: Array, level: Array, token: Array) -> Array:
        """As in transformers, the later of two equal tokens ranks higher."""
        level, token = (array.reshape(rows, *[1] * (weights.ndim - 1)) for array in (level, token))
        return jnp.where((weights > level) | ((weights == level) & (ids > token)), weights, 0)

    def propose(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        turn, level, token, masses, pending = carry
        uniform = jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, turn), (2,), jnp.float32))(keys)
        uniform = jnp.where(greedy[:, None], 0, uniform)
        group = _invert(masses, uniform[:, 0])
        member = _invert(above(weights[inputs, group], ids[0, group], level, token), uniform[:, 1])
        level, token = weights[inputs, group, member], jnp.where(pending, group * size + member, token)
        masses = above(weights, ids, level, token).sum(axis=2)
        total = masses.sum(axis=1)
        return (
            turn + 1,
            level,
            token,
            masses,
            pending & (total >= allowed) & (total > 0) & (filters.top_p < 1) & ~greedy,
        )

    floor, none = jnp.maximum(cut, filters.min_p), jnp.full(rows, -1, jnp.int32)
    start = (jnp.int32(0), floor, none, above(weights, ids, floor, none).sum(axis=2), live)
    token = jax.lax.while_loop(lambda carry: carry[-1].any(), propose, start)[2]
    return jnp.clip(token, 0, vocab_size - 1)
