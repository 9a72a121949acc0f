"""Projections and dropout. Features stay float32 between layers, whatever the weights are."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray


def is_few_rows(rows: int) -> bool:
    """Whether a product is faster with its large operand on the left.

    XLA's CPU back end repacks the right operand on every call, which for few rows costs more than the arithmetic.
    """
    return rows < 128 and jax.default_backend() == "cpu"


def project(x: Float[Array, "*batch inputs"], weight: Float[Array, "outputs inputs"]) -> Float[Array, "*batch outputs"]:
    rows = math.prod(x.shape[:-1])
    flat = x.reshape(rows, x.shape[-1]).astype(weight.dtype)
    if is_few_rows(rows):
        # Without the barrier, XLA folds the transposes away and swaps the operands back.
        y = jax.lax.optimization_barrier(jnp.matmul(weight, flat.T, preferred_element_type=jnp.float32)).T
    else:
        y = jnp.matmul(flat, weight.T, preferred_element_type=jnp.float32)
    return y.reshape(*x.shape[:-1], len(weight))


def normal_weight(rngs: nnx.Rngs, rows: int, columns: int, dtype: DTypeLike, gain: float = 1.0) -> nnx.Param:
    """It turns inputs of unit variance into outputs whose deviation is `gain`."""
    return nnx.Param(jax.random.normal(rngs.params(), (rows, columns), dtype) * (gain * columns**-0.5))


class Linear(nnx.Module):
    """Its weight is [outputs, inputs]: see `is_few_rows`."""

    def __init__(
        self, inputs: int, outputs: int, *, bias: bool, rngs: nnx.Rngs, dtype: DTypeLike, gain: float = 1.0
    ) -> None:
        self.weight = normal_weight(rngs, outputs, inputs, dtype, gain)
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = project(x, self.weight[...])
        return y if self.bias is None else y + jnp.broadcast_to(self.bias[...], y.shape)


def dropout(x: Float[Array, "*shape"], rate: float, key: PRNGKeyArray | None) -> Float[Array, "*shape"]:
    """Does nothing without a key, which is how evaluation and decoding run."""
    if key is None or rate == 0:
        return x
    # Sixteen bits for each draw cost a quarter of `jax.random.bernoulli` on the CPU.
    bits = jax.random.bits(key, (*x.shape[:-1], -(-x.shape[-1] // 2)), jnp.uint32).view(jnp.uint16)
    dropped = min(round(rate * 2**16), 2**16 - 1)
    return jnp.where(bits[..., : x.shape[-1]] >= np.uint16(dropped), x / (1 - dropped / 2**16), 0)
