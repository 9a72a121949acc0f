"""Reductions over a wide row of scores. The top-k is exact, and reads the row once, with `max`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..layers.kernels.groups import group_maxima, group_totals, grouped


def top_k(
    values: Float[Array, "batch width"], count: int
) -> tuple[Float[Array, "batch count"], Int[Array, "batch count"]]:
    """The largest values, in order, and their indices."""
    # Slicing top_k's result makes XLA sort the whole row. One barrier on the pair has crashed XLA on a mesh.
    largest, index = jax.lax.top_k(values, count)
    return jax.lax.optimization_barrier(largest), jax.lax.optimization_barrier(index)


def row_max(scores: Float[Array, "rows vocab"]) -> Float[Array, "rows 1"]:
    """By groups, so that the search for candidates can share the pass."""
    return group_maxima(scores).max(axis=1, keepdims=True)


def row_sum(values: Float[Array, "rows groups group"]) -> Float[Array, " rows"]:
    # Over both axes at once, XLA writes all the values out to fresh memory first.
    return jax.lax.optimization_barrier(values.sum(axis=2)).sum(axis=1)


def log_total(scores: Float[Array, "rows vocab"], normalize: bool = True) -> Float[Array, "rows 1"]:
    """What log-softmax subtracts: 0 for a row of -inf, or without `normalize`; NaN for a row that holds NaN or +inf."""
    top = row_max(scores)
    if not normalize:
        return jnp.where(top < jnp.inf, jnp.zeros_like(top), jnp.nan)
    top = jnp.where(top == -jnp.inf, 0, top)
    total = group_totals(scores, top).sum(axis=1, keepdims=True)
    return top + jnp.log(jnp.where(total == 0, 1, total))


def best_tokens(
    scores: Float[Array, "rows vocab"], offsets: Float[Array, "batch beams"], count: int
) -> tuple[Float[Array, "batch count"], Int[Array, "batch count"], Int[Array, "batch count"]]:
    """Each input's largest sums of a beam's offset and one of its scores, in order, with their beams and tokens.

    They lie in the `count` groups with the largest maxima. A beam whose offset is -inf is ignored, NaN and all.
    """

    def shifted(values: Array, offsets: Array) -> Array:
        return jnp.where(offsets > -jnp.inf, values + offsets, -jnp.inf).reshape(len(values), -1)

    batch, num_beams = offsets.shape
    groups = grouped(scores)
    _, per_beam, size = groups.shape
    inputs = jnp.arange(batch)[:, None]
    maxima = shifted(group_maxima(scores).reshape(batch, num_beams, per_beam), offsets[:, :, None])
    beam, group = jnp.divmod(top_k(maxima, min(count, num_beams * per_beam))[1], per_beam)
    best, index = top_k(shifted(groups[inputs * num_beams + beam, group], offsets[inputs, beam][:, :, None]), count)
    token = group[inputs, index // size] * size + index % size
    return best, beam[inputs, index // size], jnp.minimum(token, scores.shape[1] - 1)
