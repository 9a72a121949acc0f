"""A convolution over time, as a product with a matrix, so that it is stored and multiplied like any other."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from .linear import Linear

TAPS = 3


class Convolution(Linear):
    """Each output reads a frame and its two neighbours. The weight is [outputs, inputs, taps], flattened."""

    def __init__(self, inputs: int, outputs: int, *, stride: int, rngs: nnx.Rngs, dtype: DTypeLike) -> None:
        super().__init__(inputs * TAPS, outputs, bias=True, rngs=rngs, dtype=dtype)
        self.stride = stride

    def slide(
        self, x: Float[Array, "batch frames inputs"], real: Bool[Array, "batch frames"]
    ) -> Float[Array, "batch _ outputs"]:
        """The outputs at every `stride`th frame. Frames that are not `real` count as zero, like those outside."""
        frames = x.shape[1]
        padded = jnp.pad(jnp.where(real[:, :, None], x, 0), ((0, 0), (TAPS // 2, TAPS // 2), (0, 0)))
        taps = jnp.stack([padded[:, tap : tap + frames : self.stride] for tap in range(TAPS)], axis=3)
        return self(taps.reshape(*taps.shape[:2], -1), real[:, :: self.stride])
