"""Projections and dropout. Features stay float32 between layers, whatever the weights are."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from .matrix import matrix, normal


class Linear(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, *, bias: bool, rngs: nnx.Rngs, dtype: DTypeLike, gain: Any = 1.0
    ) -> None:
        self.weight = matrix(normal(rngs, outputs, inputs, dtype, gain))
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = self.weight.project(x)
        return y if self.bias is None else y + jnp.broadcast_to(self.bias[...], y.shape)


def dropout(x: Float[Array, "*shape"], rate: float, key: PRNGKeyArray | None) -> Float[Array, "*shape"]:
    """Does nothing without a key, which is how evaluation and decoding run."""
    if key is None or rate == 0:
        return x
    # Sixteen bits for each draw cost a quarter of `jax.random.bernoulli` on the CPU.
    bits = jax.random.bits(key, (*x.shape[:-1], -(-x.shape[-1] // 2)), jnp.uint32).view(jnp.uint16)
    dropped = min(round(rate * 2**16), 2**16 - 1)
    return jnp.where(bits[..., : x.shape[-1]] >= np.uint16(dropped), x / (1 - dropped / 2**16), 0)
