"""Exact top-k that reads a wide row once, with `max`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_GROUP = 128


def top_k(
    values: Float[Array, "batch width"], count: int
) -> tuple[Float[Array, "batch count"], Int[Array, "batch count"]]:
    """The largest values, in order, and their indices."""
    batch, width = values.shape
    groups = -(-width // _GROUP)
    if groups <= 2 * count or width <= 8 * _GROUP:
        # Slicing top_k's result makes XLA sort the whole row.
        return jax.lax.optimization_barrier(tuple(jax.lax.top_k(values, count)))
    # The best `count` values lie in the `count` groups with the best maxima.
    grouped = jnp.pad(values, ((0, 0), (0, -width % _GROUP)), constant_values=-jnp.inf).reshape(batch, groups, _GROUP)
    _, chosen = top_k(grouped.max(axis=2), count)
    best, inside = top_k(jnp.take_along_axis(grouped, chosen[:, :, None], axis=1).reshape(batch, -1), count)
    index = jnp.take_along_axis(chosen, inside // _GROUP, axis=1) * _GROUP + inside % _GROUP
    return best, jnp.minimum(index, width - 1)
