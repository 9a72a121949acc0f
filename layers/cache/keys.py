"""The keys and values of the write-once cache. Each stays in the cell that `cells.py` gave it."""

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ...configs.masks import Mask
from ..attention.dense import Keys
from ..checks import AnyArray
from ..tokens import Tokens, regroup
from .cells import CellTable, Placement, cells_for, with_cells_for


def _write_head(
    stored: Float[Array, "cells head_dim"], new: Float[Array, "new head_dim"], cells: Int[Array, " new"]
) -> Float[Array, "cells head_dim"]:
    return stored.at[cells].set(new, mode="drop")


class Stored(struct.PyTreeNode):
    """Keys and values that all of an input's beams share."""

    keys: Float[Array, "batch kv_heads cells head_dim"]
    values: Float[Array, "batch kv_heads cells head_dim"]

    @classmethod
    def of(
        cls,
        key: Float[Array, "batch length kv_heads head_dim"],
        value: Float[Array, "batch length kv_heads head_dim"],
        dtype: DTypeLike,
    ) -> "Stored":
        """Keys and values from vectors that are laid out token by token, as a projection gives them."""
        return cls(key.swapaxes(1, 2).astype(dtype), value.swapaxes(1, 2).astype(dtype))

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: DTypeLike) -> "Stored":
        """Empty cells. Keys and values are two arrays, so that each can be donated."""
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def fork(self, num_beams: int, steps: int) -> "Stored":
        return self

    def follow(self, parents: Int[AnyArray, "batch beams"]) -> "Stored":
        return self

    def write(self, new: "Stored", cells: Int[Array, "batch new"]) -> "Stored":
        """These keys and values with the new ones in `cells`. A cell past the end takes nothing."""
        # Mapped over rows and heads, XLA scatters in place, and neither transposes the cache nor gathers its shards.
        # With a single index, it would copy the cache too.
        write = jax.vmap(jax.vmap(_write_head))
        cells = jnp.broadcast_to(cells[:, None], new.keys.shape[:3])
        return self.replace(keys=write(self.keys, new.keys, cells), values=write(self.values, new.values, cells))

    def at(self, tokens: Tokens) -> Keys:
        """These keys and values as attention reads them, with `tokens` in their cells."""
        return Keys(self.keys, self.values, tokens)

    def extend(self, new: "Stored", placement: Placement, tokens: Tokens) -> tuple["Stored", list[Keys]]:
        """Writes the new keys and values, and returns what their queries read of this part, which holds `tokens`."""
        written = self.write(new, placement.cells)
        if placement.fresh is not None:
            return written, [self.at(tokens), new.at(placement.fresh)]
        keys = written.at(tokens).replace(lineage=placement.lineage, ancestors=placement.ancestors)
        return written, [keys]


class KeyValueCache(struct.PyTreeNode):
    """One self-attention layer's keys and values. With a `window`, it keeps only that many for each beam."""

    window: int | None = struct.field(pytree_node=False)
    looks_ahead: bool = struct.field(pytree_node=False)
    prompt: Stored
    generated: Stored | None = None

    @classmethod
    def empty(
        cls, mask: Mask, *, batch_size: int, prompt_capacity: int, kv_heads: int, head_dim: int, dtype: DTypeLike
    ) -> "KeyValueCache":
        """A cache with as many prompt cells as `mask` can read of `prompt_capacity` tokens."""
        window = None if mask.lookback is None else mask.lookback + 1
        shape = (batch_size, kv_heads, cells_for(prompt_capacity, window), head_dim)
        return cls(window=window, looks_ahead=mask.lookahead != 0, prompt=Stored.zeros(shape, dtype))

    def empty_table(self) -> CellTable:
        """The table for this cache before it holds a token."""
        batch, _, capacity, _ = self.prompt.keys.shape
        return CellTable(self.window, jnp.full((batch, capacity), -1, jnp.int32))

    def fork(self, num_beams: int, steps: int) -> "KeyValueCache":
        return self._with_generated(len(self.prompt.keys), num_beams * cells_for(steps, self.window))

    def split(self, count: int, steps: int) -> "KeyValueCache":
        return self._with_generated(len(self.prompt.keys) * count, cells_for(steps, self.window))

    def grow(self, steps: int, more_steps: int) -> "KeyValueCache":
        larger = jax.tree.map(lambda array: with_cells_for(array, 2, self.window, steps, more_steps), self.generated)
        return self.replace(generated=larger)

    def follow(self, parents: Int[AnyArray, "batch beams"]) -> "KeyValueCache":
        return self

    def extend(self, new: Stored, placement: Placement) -> tuple["KeyValueCache", list[Keys]]:
        """Writes the new keys and values, and returns all that their queries may read."""
        if self.generated is None or placement.generated is None:
            prompt, parts = self.prompt.extend(new, placement, placement.prompt)
            return self.replace(prompt=prompt), parts
        new = jax.tree.map(lambda array: regroup(array, len(placement.cells), axis=2), new)
        generated, parts = self.generated.extend(new, placement, placement.generated)
        return self.replace(generated=generated), [self.prompt.at(placement.prompt), *parts]

    def _with_generated(self, rows: int, capacity: int) -> "KeyValueCache":
        _, kv_heads, _, head_dim = self.prompt.values.shape
        generated = Stored.zeros((rows, kv_heads, capacity, head_dim), self.prompt.values.dtype)
        return self.replace(generated=generated)
