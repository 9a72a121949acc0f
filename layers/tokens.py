"""Where each token stands: all that a mask may know about it."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Int

from .checks import Unchecked, row_lengths


def regroup(array: Array, batch: int, axis: int) -> Array:
    """Moves tokens between the leading axis and `axis`: an input's rows stand side by side there, or apart."""
    if len(array) == batch:
        return array
    array = jnp.moveaxis(array, axis, 1)
    return jnp.moveaxis(array.reshape(batch, -1, *array.shape[2:]), 1, axis)


def _rank_in_segment(
    segment: Int[Array, "batch length"], index: Int[Array, "batch length"]
) -> Int[Array, "batch length"]:
    """How many tokens of its own segment stand before each token."""
    ordered, order = jax.lax.sort_key_val(segment, index)
    opens_segment = ordered != jnp.roll(ordered, 1, axis=1)
    starts = jax.lax.cummax(jnp.where(opens_segment, index, 0), axis=1)
    return jnp.put_along_axis(index, order, index - starts, axis=1, inplace=False)


class Tokens(struct.PyTreeNode):
    """Absolute positions and segment ids, where segment 0 is padding."""

    position: Int[Array, "batch length"]
    segment: Int[Array, "batch length"]
    prefix_length: Int[Array, "batch length"] | None = None

    @classmethod
    def of(
        cls,
        batch: int,
        length: int,
        *,
        lengths: Int[ArrayLike, " batch"] | Unchecked | None = None,
        segment_ids: Int[ArrayLike, "batch length"] | Unchecked | None = None,
        prefix_lengths: Int[ArrayLike, " batch"] | Int[ArrayLike, "batch length"] | Unchecked | None = None,
        offset: Int[ArrayLike, " #batch"] | Unchecked = 0,
    ) -> "Tokens":
        """Rows that are right-padded to `lengths`, or packed. `offset` counts the tokens already cached.

        A segment's positions count its own tokens, even if they do not stand together.
        """
        index = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (batch, length))
        if segment_ids is None:
            segment = (index < row_lengths(lengths, batch, length)[:, None]).astype(jnp.int32)
        else:
            segment = jnp.asarray(segment_ids, jnp.int32)
            if lengths is not None or segment.shape != index.shape:
                raise ValueError(f"give either lengths, or segment ids of shape {list(index.shape)}")
            index = _rank_in_segment(segment, index)
        prefix = None
        if prefix_lengths is not None:
            prefix = jnp.broadcast_to(jnp.asarray(prefix_lengths, jnp.int32).reshape(batch, -1), index.shape)
        position = index + jnp.asarray(offset, jnp.int32).reshape(-1, 1)
        return cls(position=position, segment=segment, prefix_length=prefix)

    @property
    def real(self) -> Bool[Array, "*shape"]:
        """Which tokens are not padding."""
        return jnp.not_equal(self.segment, 0)

    def regroup(self, batch: int) -> "Tokens":
        """Sets the beams of each input side by side, as that input's queries."""
        return jax.tree.map(lambda array: array.reshape(batch, -1), self)
