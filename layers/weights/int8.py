"""Matrices that multiply 8-bit integers."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from ..checks import AnyArray
from ..kernels.products import int8_product, int8_steps
from .matrix import Matrix

_MIXED_TOGETHER = 64


class Int8Matrix(Matrix):
    """Integers [outputs, inputs], and a scale [outputs, 1]. Each row of an input is rounded at a scale of its own."""

    @staticmethod
    def pack(dense: Any) -> Any:
        steps = int8_steps(dense)
        return (dense / steps).round().astype("int8"), steps

    def dense(self) -> Float[AnyArray, "outputs inputs"]:
        integers, scale = self.get_value()
        return integers * scale

    def _multiply(
        self, x: Float[AnyArray, "rows inputs"], used: Bool[AnyArray, " rows"] | None
    ) -> Float[Array, "rows _"]:
        return int8_product(x, used, *self.get_value())


def _hadamard(size: int) -> Float[np.ndarray, "size size"]:
    """The orthonormal Hadamard matrix whose size is this power of two."""
    signs = np.ones((1, 1))
    while len(signs) < size:
        signs = np.block([[signs, signs], [signs, -signs]])
    return (signs * size**-0.5).astype(np.float32)


def _mixed(rows: Float[AnyArray, "rows inputs"]) -> Float[Array, "rows inputs"]:
    """Rotates runs of inputs by a Hadamard matrix, which spreads an outlier over its run and keeps inner products."""
    size = math.gcd(rows.shape[1], _MIXED_TOGETHER)
    return jnp.matmul(rows.reshape(-1, size), _hadamard(size)).reshape(rows.shape)


@jax.jit
def _rounded_head(table: Float[Array, "outputs inputs"]) -> tuple[Array, ...]:
    """The integers, scale, mean and spread that `Int8Head` keeps beside its table."""
    table = table.astype(jnp.float32)
    mean = table.mean(axis=0, keepdims=True)
    spread = table.std(axis=0, keepdims=True).clip(min=1e-30)
    integers, scale = Int8Matrix.pack(_mixed((table - mean) / spread))
    return integers, scale, mean, spread


class Int8Head(Matrix):
    """A bfloat16 table, which embeds and is saved, and integers made from it, which give the logits.

    A head's inputs have outliers where its rows hardly differ, so plain rounding would lose all the other inputs. The
    integers therefore stand for each row's difference from the mean row, in units of each input's spread, mixed.
    """

    @staticmethod
    def pack(dense: Any) -> Any:
        table = dense.astype(jnp.bfloat16)
        return table, *_rounded_head(table)

    def dense(self) -> Float[AnyArray, "outputs inputs"]:
        table, *_ = self.get_value()
        return table

    def _multiply(
        self, x: Float[AnyArray, "rows inputs"], used: Bool[AnyArray, " rows"] | None
    ) -> Float[Array, "rows _"]:
        _, integers, scale, mean, spread = self.get_value()
        # Not a sum of products, which XLA would fuse with all that follows into two slow passes over the logits.
        return int8_product(_mixed(x * spread), used, integers, scale) + jnp.matmul(x, mean.T, precision="highest")


def _quantized(module: nnx.Module, name: str, weight: Matrix) -> Matrix:
    """What replaces a module's matrix: integers wherever it multiplies, and bfloat16 wherever it embeds."""
    # A decoder with no head of its own multiplies by its embedding.
    is_tied = name == "embedding" and "head" in vars(module) and vars(module)["head"] is None
    if name == "head" or is_tied:
        return Int8Head(Int8Head.pack(weight.dense()))
    if name == "embedding":
        return Matrix(weight.dense().astype(jnp.bfloat16))
    return Int8Matrix(Int8Matrix.pack(weight.dense().astype(jnp.float32)))


def quantize[Module: nnx.Module](model: Module) -> Module:
    """A copy for decoding, with int8 products and bfloat16 embeddings. It cannot be trained."""
    model = jax.tree.map(lambda leaf: leaf, model)
    modules = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)]
    for module in modules:
        for name, value in list(vars(module).items()):
            if isinstance(value, Matrix):
                setattr(module, name, _quantized(module, name, value))
    return model
