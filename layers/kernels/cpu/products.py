"""Matrix products, written so that XLA's CPU back end takes its fast routes."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Num

from ...checks import AnyArray


def weight_first_product(
    x: Float[AnyArray, "rows inputs"], weight: Float[AnyArray, "outputs inputs"]
) -> Float[Array, "rows outputs"]:
    """`x @ weight.T`. The CPU repacks the right operand on every call, which for few rows costs more than the sums."""
    product = jnp.matmul(weight, x.T, preferred_element_type=jnp.float32)
    # Without the barrier, XLA folds the transposes away and swaps the operands back.
    return jax.lax.optimization_barrier(product).T


def fenced_product(
    x: Float[AnyArray, "rows inputs"], weight: Num[AnyArray, "inputs outputs"], dtype: DTypeLike
) -> Num[Array, "rows outputs"]:
    """`x @ weight` in the weight's narrow type, summed in `dtype`, and fused with nothing that follows."""
    # With a single row, jax 0.10 is ten times slower than with two.
    spare_rows = 1 if len(x) == 1 else 0
    padded = jnp.pad(x, ((0, spare_rows), (0, 0))).astype(weight.dtype)
    product = jnp.matmul(padded, weight, preferred_element_type=dtype)
    return jax.lax.optimization_barrier(product)[: len(x)]
