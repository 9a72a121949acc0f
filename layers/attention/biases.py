"""Additive attention biases that can be evaluated a tile at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from ..tokens import Tokens


class Lookup(NamedTuple):
    """A bias for a reader that wants only some of its values."""

    table: Float[Array, "#batch #heads #target width"]
    columns: Int[Array, "#batch #target source"]


class RelativeBias(struct.PyTreeNode):
    """A value for each head and each distance from -reach to reach. Keys further away share the ends."""

    by_distance: Float[Array, "heads distances"]

    def tile(self, axis: int, start: Int[Array, ""], size: int) -> "RelativeBias":
        return self

    def lookup(self, queries: Tokens, keys: Tokens) -> Lookup:
        """The bias as a table, and where in it each query finds each key's value."""
        distances = self.by_distance.shape[1]
        index = keys.position[:, None, :] - queries.position[:, :, None] + distances // 2
        return Lookup(self.by_distance[None, :, None], jnp.clip(index, 0, distances - 1))

    def values(self, queries: Tokens, keys: Tokens) -> Float[Array, "batch heads target source"]:
        """The bias of each query for each key."""
        heads, distances = self.by_distance.shape
        index = self.lookup(queries, keys).columns[:, None]
        head_starts = distances * jnp.arange(heads).reshape(1, heads, 1, 1)
        flat = self.by_distance.reshape(-1)
        return flat.at[head_starts + index].get(mode="promise_in_bounds")


class DenseBias(struct.PyTreeNode):
    """A value for each query and key, written out."""

    table: Float[Array, "batch #heads #target source"]

    def tile(self, axis: int, start: Int[Array, ""], size: int) -> "DenseBias":
        """The part for `size` queries (axis 2) or keys (axis 3)."""
        if self.table.shape[axis] == 1:
            return self
        return self.replace(table=jax.lax.dynamic_slice_in_dim(self.table, start, size, axis))

    def lookup(self, queries: Tokens, keys: Tokens) -> Lookup:
        return Lookup(self.table, jnp.arange(self.table.shape[3])[None, None])

    def values(self, queries: Tokens, keys: Tokens) -> Float[Array, "batch #heads #target source"]:
        return self.table


Bias = RelativeBias | DenseBias
