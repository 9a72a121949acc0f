"""Rotary angles and T5's distance buckets."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..configs.positions import LinearScaling, Llama3Scaling, RelativePositions, RotaryPositions
from .attention.biases import RelativeBias
from .checks import AnyArray


def rotary_frequencies(config: RotaryPositions, head_dim: int) -> Float[np.ndarray, " half"]:
    """The angle by which each pair of a head's features turns from one position to the next."""
    frequencies = float(config.base) ** -(np.arange(0, head_dim, 2) / head_dim)
    scaling = config.scaling
    if isinstance(scaling, LinearScaling):
        frequencies /= scaling.factor
    elif isinstance(scaling, Llama3Scaling):
        turns = frequencies * scaling.original_max_position_embeddings / (2 * math.pi)
        kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        frequencies *= kept + (1 - kept) / scaling.factor
    return frequencies.astype(np.float32)


def rotate(
    x: Float[AnyArray, "batch length *heads head_dim"],
    positions: Int[AnyArray, "batch length"],
    config: RotaryPositions,
) -> Float[Array, "batch length *heads head_dim"]:
    """Queries or keys, turned by the angles of their positions."""
    # Angles are float32 whatever `x` is: bfloat16 cannot tell position 256 from 257.
    angles = positions.astype(jnp.float32)[:, :, None] * rotary_frequencies(config, x.shape[-1])[None, None]
    head_axes = tuple(range(2, x.ndim - 1))
    cos = jnp.expand_dims(jnp.cos(angles), head_axes)
    sin = jnp.expand_dims(jnp.sin(angles), head_axes)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def distance_buckets(config: RelativePositions, bidirectional: bool) -> Int[np.ndarray, " distances"]:
    """The bucket of each key position minus query position, from -max_distance to max_distance."""
    offset = np.arange(-config.max_distance, config.max_distance + 1)
    buckets = config.num_buckets // 2 if bidirectional else config.num_buckets
    distance = np.abs(offset) if bidirectional else np.maximum(-offset, 0)
    exact = buckets // 2
    # In float32, as T5 was trained: some distances lie right on a bucket's edge.
    growth = np.log(np.maximum(distance, 1).astype(np.float32) / exact) / math.log(config.max_distance / exact)
    logarithmic = np.minimum(exact + (growth * (buckets - exact)).astype(int), buckets - 1)
    bucket = np.where(distance < exact, distance, logarithmic)
    # Keys after the query have the upper half of the buckets.
    return np.where(offset > 0, bucket + buckets, bucket) if bidirectional else bucket


def relative_bias(
    table: Float[AnyArray, "buckets heads"], config: RelativePositions, bidirectional: bool
) -> RelativeBias:
    """The learned table of buckets, spread over the distances."""
    return RelativeBias(jnp.asarray(table)[distance_buckets(config, bidirectional)].T.astype(jnp.float32))
