"""A matrix [outputs, inputs] of floats, stored the way round that multiplies fastest in its type."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Num

from ..checks import AnyArray
from ..kernels import platform
from ..kernels.cpu.products import fenced_product, weight_first_product


class Matrix(nnx.Param):
    """A float32 matrix, stored as [outputs, inputs]."""

    output_axis: ClassVar[int] = 0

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

    def project(self, x: Float[AnyArray, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        """`x @ dense().T`, in float32."""
        leading = x.shape[:-1]
        y = self._multiply(x.reshape(math.prod(leading), x.shape[-1]))
        return y.reshape(*leading, y.shape[1])

    def _multiply(self, x: Float[AnyArray, "rows inputs"]) -> Float[Array, "rows outputs"]:
        weight = self.get_value()
        x = x.astype(weight.dtype)
        if len(x) < platform.current().weight_first_rows:
            return weight_first_product(x, weight)
        return jnp.matmul(x, weight.T, preferred_element_type=jnp.float32)


def narrow_product(
    x: Float[AnyArray, "rows inputs"], weight: Num[AnyArray, "inputs outputs"], dtype: DTypeLike
) -> Num[Array, "rows outputs"]:
    """`x @ weight` in the weight's 16-bit or 8-bit type, summed in `dtype`."""
    if platform.current().fences_narrow_products:
        return fenced_product(x, weight, dtype)
    return jnp.matmul(x.astype(weight.dtype), weight, preferred_element_type=dtype)


class HalfMatrix(Matrix):
    """A 16-bit matrix, stored as [inputs, outputs]: the other way, XLA transposes it slowly on every call."""

    output_axis = 1

    @staticmethod
    def pack(dense: Any) -> Any:
        return dense.T

    def dense(self) -> Float[AnyArray, "outputs inputs"]:
        return self.get_value().T

    def rows(self, index: Int[AnyArray, "*shape"]) -> Float[Array, "*shape inputs"]:
        # Element by element: for whole columns, XLA would transpose the matrix.
        table = jnp.asarray(self.get_value())
        inputs = jnp.expand_dims(jnp.arange(len(table)), tuple(range(index.ndim)))
        outputs = jnp.clip(index, 0, table.shape[1] - 1)[..., None]
        return table[inputs, outputs].astype(jnp.float32)

    def _multiply(self, x: Float[AnyArray, "rows inputs"]) -> Float[Array, "rows outputs"]:
        return narrow_product(x, self.get_value(), jnp.float32)


def normal(rngs: nnx.Rngs, rows: int, columns: int, dtype: DTypeLike, gain: Any = 1.0) -> Float[Array, "rows columns"]:
    """A random matrix that turns inputs of unit variance into outputs of deviation `gain`, which may differ by row."""
    return (jax.random.normal(rngs.params(), (rows, columns), dtype) * (gain * columns**-0.5)).astype(dtype)


def matrix(dense: Float[AnyArray, "outputs inputs"]) -> Matrix:
    """The parameter that stores `dense` in the layout for its type."""
    kind = Matrix if dense.dtype == jnp.float32 else HalfMatrix
    return kind(kind.pack(dense))
