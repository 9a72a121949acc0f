"""Matrices that multiply 8-bit integers."""

import functools
import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from .matrix import Matrix, matrix, narrow_product

_Module = TypeVar("_Module", bound=nnx.Module)
_LARGEST = 127
_MIXED_TOGETHER = 64


def _steps(rows: Any) -> Any:
    """For each row, the step at which its largest magnitude is the largest integer."""
    return (abs(rows).max(axis=1, keepdims=True) / _LARGEST).clip(min=1e-30)


def _rounded_product(x: Float[Array, "rows inputs"], integers: Array, scale: Array) -> Float[Array, "rows outputs"]:
    steps = _steps(x)
    return narrow_product(jnp.round(x / steps), integers, jnp.int32) * steps * scale


class Int8Matrix(Matrix):
    """Integers [inputs, outputs], and a scale [1, outputs]. Each row of an input is rounded at a scale of its own."""

    output_axis = 1

    @staticmethod
    def pack(dense: Any) -> Any:
        steps = _steps(dense)
        return (dense / steps).round().astype("int8").T, steps.T

    def dense(self) -> Float[Array, "outputs inputs"]:
        integers, scale = self.get_value()
        return (integers * scale).T

    def _multiply(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        return _rounded_product(x, *self.get_value())


def _mixed(rows: Float[Array, "rows inputs"]) -> Float[Array, "rows inputs"]:
    """Rotates runs of inputs by a Hadamard matrix, which spreads an outlier over its run and keeps inner products."""
    size = math.gcd(rows.shape[1], _MIXED_TOGETHER)
    signs = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1), np.ones((1, 1)))
    return (rows.reshape(-1, size) @ (signs * size**-0.5).astype(np.float32)).reshape(rows.shape)


@jax.jit
def _rounded_head(table: Float[Array, "outputs inputs"]) -> tuple[Array, ...]:
    table = table.astype(jnp.float32)
    mean, spread = table.mean(axis=0, keepdims=True), table.std(axis=0, keepdims=True).clip(min=1e-30)
    return *Int8Matrix.pack(_mixed((table - mean) / spread)), mean, spread


class Int8Head(Matrix):
    """A bfloat16 table, which embeds and is saved, and integers made from it, which give the logits.

    A head's inputs have outliers where its rows hardly differ, so plain rounding would lose all the other inputs. The
    integers therefore stand for each row's difference from the mean row, in units of each input's spread, mixed.
    """

    @staticmethod
    def pack(dense: Any) -> Any:
        table = dense.astype(jnp.bfloat16)
        return table, *_rounded_head(table)

    def dense(self) -> Float[Array, "outputs inputs"]:
        return self.get_value()[0]

    def _multiply(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        _, integers, scale, mean, spread = self.get_value()
        # Not a sum of products, which XLA would fuse with all that follows into two slow passes over the logits.
        return _rounded_product(_mixed(x * spread), integers, scale) + jnp.matmul(x, mean.T, precision="highest")


def quantize(model: _Module) -> _Module:
    """A copy for decoding, with int8 products and bfloat16 embeddings. It cannot be trained."""
    model = jax.tree.map(lambda leaf: leaf, model)
    for module in [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)]:
        for name, value in list(vars(module).items()):
            if not isinstance(value, Matrix):
                continue
            # A decoder with no head of its own multiplies by its embedding.
            if name == "head" or (name == "embedding" and getattr(module, "head", value) is None):
                setattr(module, name, Int8Head(Int8Head.pack(value.dense())))
            elif name == "embedding":
                setattr(module, name, matrix(value.dense().astype(jnp.bfloat16)))
            else:
                setattr(module, name, Int8Matrix(Int8Matrix.pack(value.dense().astype(jnp.float32))))
    return model
