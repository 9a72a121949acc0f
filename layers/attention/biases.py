"""Additive attention biases that can be evaluated a tile at a time."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from ..tokens import Tokens


class RelativeBias(struct.PyTreeNode):
    """A value for each head and each distance from -reach to reach. Keys further away share the ends."""

    by_distance: Float[Array, "heads distances"]

    def tile(self, axis: int, start: Int[Array, ""], size: int) -> "RelativeBias":
        return self

    def gather(self, rows: Int[Array, " count"], cells: Int[Array, "count size"]) -> "RelativeBias":
        return self

    def values(self, queries: Tokens, keys: Tokens) -> Float[Array, "batch heads target source"]:
        """The bias of each query for each key."""
        heads, distances = self.by_distance.shape
        index = keys.position[:, None, None, :] - queries.position[:, None, :, None] + distances // 2
        head_starts = distances * jnp.arange(heads).reshape(1, heads, 1, 1)
        flat = self.by_distance.reshape(-1)
        return flat.at[head_starts + jnp.clip(index, 0, distances - 1)].get(mode="promise_in_bounds")


class DenseBias(struct.PyTreeNode):
    """A value for each query and key, written out."""

    table: Float[Array, "batch #heads #target source"]

    def tile(self, axis: int, start: Int[Array, ""], size: int) -> "DenseBias":
        """The part for `size` queries (axis 2) or keys (axis 3)."""
        if self.table.shape[axis] == 1:
            return self
        return self.replace(table=jax.lax.dynamic_slice_in_dim(self.table, start, size, axis))

    def gather(self, rows: Int[Array, " count"], cells: Int[Array, "count size"]) -> "DenseBias":
        """The part for some keys of each of some rows."""
        return self.replace(table=jnp.moveaxis(self.table[rows[:, None], :, :, cells], 1, 3))

    def values(self, queries: Tokens, keys: Tokens) -> Float[Array, "batch #heads #target source"]:
        return self.table


Bias = RelativeBias | DenseBias
