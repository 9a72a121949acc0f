"""Projections and dropout. Features stay float32 between layers, whatever the weights are."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ..checks import AnyArray
from .matrix import Matrix, normal


class Linear(nnx.Module):
    """A projection, with an optional bias. `gain` is its outputs' deviation at the start, for unit inputs."""

    def __init__(
        self, inputs: int, outputs: int, *, bias: bool, rngs: nnx.Rngs, dtype: DTypeLike, gain: Any = 1.0
    ) -> None:
        self.weight = Matrix(normal(rngs, outputs, inputs, dtype, gain))
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def __call__(
        self, x: Float[AnyArray, "*batch inputs"], used: Bool[AnyArray, "*batch"] | None = None
    ) -> Float[Array, "*batch outputs"]:
        """The outputs of rows that are not `used` mean nothing."""
        y = self.weight.project(x, used)
        return y if self.bias is None else y + jnp.broadcast_to(self.bias[...], y.shape)


def dropout(x: Float[AnyArray, "*shape"], rate: float | int, key: PRNGKeyArray | None) -> Float[Array, "*shape"]:
    """Zeroes features at `rate` and scales up the rest. Without a key, as in decoding, it does nothing."""
    if key is None or rate == 0:
        return jnp.asarray(x)
    # Sixteen bits for each draw cost a quarter of `jax.random.bernoulli` on the CPU.
    *leading, width = x.shape
    bits = jax.random.bits(key, (*leading, -(-width // 2)), jnp.uint32).view(jnp.uint16)
    dropped = min(round(rate * 2**16), 2**16 - 1)
    return jnp.where(bits[..., :width] >= np.uint16(dropped), x / (1 - dropped / 2**16), 0)
