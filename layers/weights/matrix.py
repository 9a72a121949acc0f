"""A matrix [outputs, inputs] of floats, and the product with it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from ..checks import AnyArray
from ..kernels.products import float_product


class Matrix(nnx.Param):
    """A matrix [outputs, inputs] that multiplies in float32, even if 16 bits are enough to store it."""

    @staticmethod
    def pack(dense: Any) -> Any:
        """The value to store for a NumPy or JAX array [outputs, inputs]."""
        return dense

    def dense(self) -> Float[AnyArray, "outputs inputs"]:
        """The matrix as floats, however it is stored."""
        return self.get_value()

    def rows(self, index: Int[AnyArray, "*shape"]) -> Float[Array, "*shape inputs"]:
        """The matrix's rows at `index`, in float32: an embedding lookup."""
        return jnp.take(self.dense(), index, axis=0, mode="clip").astype(jnp.float32)

    def project(
        self, x: Float[AnyArray, "*batch inputs"], used: Bool[AnyArray, "*batch"] | None = None
    ) -> Float[Array, "*batch outputs"]:
        """`x @ dense().T`, in float32. Rows that are not `used` may be left zero."""
        leading = x.shape[:-1]
        rows = math.prod(leading)
        used = jnp.ones(rows, bool) if used is None else used.reshape(rows)
        y = self._multiply(x.reshape(rows, x.shape[-1]).astype(jnp.float32), used)
        return y.reshape(*leading, y.shape[1])

    def _multiply(self, x: Float[AnyArray, "rows inputs"], used: Bool[AnyArray, " rows"]) -> Float[Array, "rows _"]:
        return float_product(x, used, self.get_value())


class HalfMatrix(Matrix):
    """A 16-bit matrix, which rounds its inputs to its own type. The sums are float32."""

    def _multiply(self, x: Float[AnyArray, "rows inputs"], used: Bool[AnyArray, " rows"]) -> Float[Array, "rows _"]:
        weight = self.get_value()
        return float_product(x.astype(weight.dtype), used, weight)


def normal(rngs: nnx.Rngs, rows: int, columns: int, dtype: DTypeLike, gain: Any = 1.0) -> Float[Array, "rows columns"]:
    """A random matrix that turns inputs of unit variance into outputs of deviation `gain`, which may differ by row."""
    return (jax.random.normal(rngs.params(), (rows, columns), dtype) * (gain * columns**-0.5)).astype(dtype)


def matrix(dense: Float[AnyArray, "outputs inputs"]) -> Matrix:
    """The parameter that multiplies in the type of `dense`."""
    return Matrix(dense) if dense.dtype == jnp.float32 else HalfMatrix(dense)
