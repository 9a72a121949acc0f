"""Where top-k and top-p cut a row's weights, found by counting and not by sorting."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ...layers.kernels import platform
from ..control import repeat_while
from ..top_k import row_sum

# From 0 to 1, which is the best token's.
Weights = Float[Array, "rows groups group"]
_BITS_OF_ONE = 0x3F800000


class Rank(NamedTuple):
    """A place in each row's order, by weight and then, as in transformers, with the later of equal tokens higher."""

    weight: Any
    token: Any


def above(rank: Rank, weights: Float[Array, "rows *tokens"], ids: Int[Array, "#rows *tokens"]) -> Array:
    """The weights of the tokens that rank higher, and 0 for the others."""
    weight = rank.weight.reshape(-1, *[1] * (weights.ndim - 1))
    token = rank.token.reshape(weight.shape)
    return jnp.where((weights > weight) | ((weights == weight) & (ids > token)), weights, 0)


def _threshold(
    weights: Weights, amounts: Weights | float, wanted: Float[Array, " rows"], needed: Bool[Array, " rows"]
) -> Float[Array, " rows"]:
    """A weight that the fewest tokens reach whose amounts add up to `wanted`, equal ones aside. 0 unless `needed`.

    It narrows down the bits of the weights, whose order is theirs.
    """
    # An accelerator tries several thresholds in about the time of one.
    ways = 8 if platform.current().far_from_host else 2

    def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        stride = (high - low + ways - 1) // ways
        cuts = jnp.minimum(
            low[:, None] + stride[:, None] * jnp.arange(1, ways, dtype=jnp.int32)[None], high[:, None] - 1
        )
        reaching = [
            jnp.where(weights >= cut[:, None, None], amounts, jnp.float32(0)) for cut in cuts.view(jnp.float32).T
        ]
        # Each pass over the weights serves all the cuts. Without the barrier, XLA writes out what it sums.
        by_group = jax.lax.optimization_barrier([each.sum(axis=2) for each in reaching])
        totals = jnp.stack(by_group, axis=1).sum(axis=2)
        low = jnp.where(totals >= wanted[:, None], cuts, low[:, None]).max(axis=1)
        high = jnp.where(totals < wanted[:, None], cuts, high[:, None]).min(axis=1)
        is_found = (totals == wanted[:, None]).any(axis=1)
        return low, jnp.where(is_found, low + 1, jnp.maximum(high, low + 1))

    start = (jnp.zeros(len(wanted), jnp.int32), jnp.where(needed, jnp.int32(_BITS_OF_ONE + 1), 1))
    turns = math.ceil(math.log(_BITS_OF_ONE, ways))
    low, _ = repeat_while(lambda bounds: (bounds[1] - bounds[0] > 1).any(), narrow, start, at_most=turns)
    return low.view(jnp.float32)


def top_k_threshold(weights: Weights, k: Int[Array, " rows"]) -> Float[Array, " rows"]:
    """A threshold that the k largest weights reach, and no smaller one; 0 where k is."""
    return _threshold(weights, 1.0, k.astype(jnp.float32), k > 0)


def nucleus_edge(weights: Weights, mass: Float[Array, " rows"], needed: Bool[Array, " rows"]) -> Rank:
    """The rank above which lie the best token, and each token that has less than `mass` above it."""
    weight = _threshold(weights, weights, mass, needed)
    higher = row_sum(jnp.where(weights > weight[:, None, None], weights, 0))
    # Of the tokens with just that weight, so many of the latest are kept.
    kept = jnp.where(higher < mass, (mass - higher) / weight, higher == 0)[:, None]
    equal = (weights == weight[:, None, None]).sum(axis=2)
    from_group_on = jax.lax.cumsum(equal, axis=1, reverse=True)
    group = jnp.maximum((from_group_on >= kept).sum(axis=1) - 1, 0)
    rows = jnp.arange(len(weights))
    members = (weights[rows, group] == weight[:, None]).astype(jnp.int32)
    from_member_on = jax.lax.cumsum(members, axis=1, reverse=True) + (from_group_on - equal)[rows, group][:, None]
    earliest = group * weights.shape[2] + (from_member_on >= kept).sum(axis=1) - 1
    return Rank(weight, (earliest - 1).astype(jnp.int32))
