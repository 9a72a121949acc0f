"""A matrix [outputs, inputs] of floats, laid out as XLA's CPU back end multiplies it fastest."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int


class Matrix(nnx.Param):
    """float32, stored as [outputs, inputs]."""

    output_axis: ClassVar[int] = 0

    @staticmethod
    def pack(dense: Any) -> Any:
        """The value to store for a NumPy or JAX array [outputs, inputs]."""
        return dense

    def dense(self) -> Float[Array, "outputs inputs"]:
        return self.get_value()

    def rows(self, index: Int[Array, "*shape"]) -> Float[Array, "*shape inputs"]:
        return jnp.take(self.dense(), index, axis=0, mode="clip").astype(jnp.float32)

    def _multiply(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        weight = self.get_value()
        x = x.astype(weight.dtype)
        # The CPU repacks the right operand on every call, which for few rows costs more than the arithmetic.
        if len(x) < 128 and jax.default_backend() == "cpu":
            # Without the barrier, XLA folds the transposes away and swaps the operands back.
            return jax.lax.optimization_barrier(jnp.matmul(weight, x.T, preferred_element_type=jnp.float32)).T
        return jnp.matmul(x, weight.T, preferred_element_type=jnp.float32)

    def project(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = self._multiply(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))
        return y.reshape(*x.shape[:-1], y.shape[1])


def narrow_product(x: Float[Array, "rows inputs"], matrix: Float[Array, "inputs outputs"], dtype: DTypeLike) -> Array:
    # With a single row, jax 0.10 is ten times slower than with two.
    padded = jnp.pad(x, ((0, len(x) == 1), (0, 0))).astype(matrix.dtype)
    return jax.lax.optimization_barrier(jnp.matmul(padded, matrix, preferred_element_type=dtype))[: len(x)]


class HalfMatrix(Matrix):
    """16 bits, stored as [inputs, outputs]: the other way, XLA transposes it slowly on every call."""

    output_axis = 1

    @staticmethod
    def pack(dense: Any) -> Any:
        return dense.T

    def dense(self) -> Float[Array, "outputs inputs"]:
        return self.get_value().T

    def rows(self, index: Int[Array, "*shape"]) -> Float[Array, "*shape inputs"]:
        # Element by element: for whole columns, XLA would transpose the matrix.
        table = self.get_value()
        inputs = jnp.arange(len(table)).reshape(*[1] * index.ndim, -1)
        return table[inputs, jnp.clip(index, 0, table.shape[1] - 1)[..., None]].astype(jnp.float32)

    def _multiply(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        return narrow_product(x, self.get_value(), jnp.float32)


def normal(rngs: nnx.Rngs, rows: int, columns: int, dtype: DTypeLike, gain: Any = 1.0) -> Float[Array, "rows columns"]:
    """It turns inputs of unit variance into outputs whose deviation is `gain`, which may differ by row."""
    return (jax.random.normal(rngs.params(), (rows, columns), dtype) * (gain * columns**-0.5)).astype(dtype)


def matrix(dense: Float[Array, "outputs inputs"]) -> Matrix:
    kind = Matrix if dense.dtype == jnp.float32 else HalfMatrix
    return kind(kind.pack(dense))
