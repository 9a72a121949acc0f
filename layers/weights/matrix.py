"""A matrix [outputs, inputs] of floats, and the product with it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from ..checks import AnyArray
from ..kernels.products import float_product


class Narrow(NamedTuple):
    """A float32 matrix, held in a 16-bit type that has each of its values."""

    values: Any


class Matrix(nnx.Param):
    """A matrix [outputs, inputs], which rounds its inputs to its own type. The sums are float32."""

    @staticmethod
    def pack(dense: Any) -> Any:
        """The value to store for a NumPy or JAX array [outputs, inputs]."""
        return dense

    def dense(self) -> Float[AnyArray, "outputs inputs"]:
        """The matrix as floats, however it is stored."""
        value = self.get_value()
        return value.values.astype(jnp.float32) if isinstance(value, Narrow) else value

    def rows(self, index: Int[AnyArray, "*shape"]) -> Float[Array, "*shape inputs"]:
        """The matrix's rows at `index`, in float32: an embedding lookup."""
        value = self.get_value()
        table = value.values if isinstance(value, Narrow) else self.dense()
        return jnp.take(table, index, axis=0, mode="clip").astype(jnp.float32)

    def project(
        self, x: Float[AnyArray, "*batch inputs"], used: Bool[AnyArray, "*batch"] | None = None
    ) -> Float[Array, "*batch outputs"]:
        """`x @ dense().T`, in float32. Rows that are not `used` may be left zero."""
        leading = x.shape[:-1]
        rows = math.prod(leading)
        used = None if used is None else used.reshape(rows)
        y = self._multiply(x.reshape(rows, x.shape[-1]).astype(jnp.float32), used)
        return y.reshape(*leading, y.shape[1])

    def _multiply(
        self, x: Float[AnyArray, "rows inputs"], used: Bool[AnyArray, " rows"] | None
    ) -> Float[Array, "rows _"]:
        weight = self.get_value()
        if isinstance(weight, Narrow):
            return float_product(x, used, weight.values)
        return float_product(x.astype(weight.dtype), used, weight)


def normal(rngs: nnx.Rngs, rows: int, columns: int, dtype: DTypeLike, gain: Any = 1.0) -> Float[Array, "rows columns"]:
    """A random matrix that turns inputs of unit variance into outputs of deviation `gain`, which may differ by row."""
    return (jax.random.normal(rngs.params(), (rows, columns), dtype) * (gain * columns**-0.5)).astype(dtype)
