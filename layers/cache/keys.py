"""The write-once cache: a key stays where it was written, and beam search only permutes a table of ancestors.

Before a search, tokens go to the prompt part, one copy for each input. `fork` adds a generated part that all of an
input's beams write to. Each new token takes the lowest slot that no live beam descends from, so the slots in use stay
near the front, and number far fewer than beams × steps. A mask over them costs the square of the beams, so wide beams
keep their ancestors' slots as indices. Rows that never change parent (samples, or continuations to
score) are `split` instead: each gets a generated part of its own, which fills as a prompt does.
"""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ..attention.dense import Keys
from ..tokens import Tokens, regroup

# From this many beams on, reading by index is faster than masking.
WIDE = 32


def _generated_capacity(window: int | None, num_beams: int, steps: int) -> int:
    return num_beams * min(steps, window or steps)


def _as_tokens(positions: Int[Array, "batch slots"]) -> Tokens:
    return Tokens(position=positions, segment=(positions >= 0).astype(jnp.int32))


class Placement(struct.PyTreeNode):
    """Where one call's tokens go and what its queries then read: worked out once for all the layers of a window.

    Attributes:
        slots: Past the end for a token that is not kept.
        fresh: Set when the tokens are read directly, because writing them could overwrite keys that they need.
    """

    slots: Int[Array, "rows new"]
    prompt: Tokens
    generated: Tokens | None = None
    lineage: Bool[Array, "batch beams generated"] | None = None
    ancestors: Int[Array, "batch beams steps"] | None = None
    fresh: Tokens | None = None


class SlotTable(struct.PyTreeNode):
    """The absolute position in each slot (-1: empty), and which generated slots each beam descends from."""

    window: int | None = struct.field(pytree_node=False)
    prompt: Int[Array, "batch prompt"]
    generated: Int[Array, "rows generated"] | None = None
    lineage: Bool[Array, "batch beams generated"] | None = None
    ancestors: Int[Array, "batch beams steps"] | None = None

    def _with_generated(self, rows: int, capacity: int) -> Self:
        if self.generated is not None:
            raise ValueError("this cache is already forked into beams; search from the one that prefill gave")
        return self.replace(generated=jnp.full((rows, capacity), -1, jnp.int32))

    def fork(self, num_beams: int, steps: int) -> Self:
        batch, capacity = len(self.prompt), _generated_capacity(self.window, num_beams, steps)
        if num_beams >= WIDE:
            steps = capacity // num_beams
            return self._with_generated(batch, steps).replace(ancestors=jnp.zeros((batch, num_beams, steps), jnp.int32))
        return self._with_generated(batch, capacity).replace(lineage=jnp.zeros((batch, num_beams, capacity), bool))

    def split(self, count: int, steps: int) -> Self:
        return self._with_generated(len(self.prompt) * count, _generated_capacity(self.window, 1, steps))

    def follow(self, parents: Int[Array, "batch beams"]) -> Self:
        tables = (self.lineage, self.ancestors)
        lineage, ancestors = jax.tree.map(lambda table: jnp.take_along_axis(table, parents[:, :, None], axis=1), tables)
        return self.replace(lineage=lineage, ancestors=ancestors)

    def holds(self, time_step: Int[Array, " batch"], count: Int[Array, " batch"]) -> Bool[Array, " batch"]:
        """Whether the prompt part has each key that `count` more tokens need, and room for their own."""
        capacity = self.prompt.shape[1]
        first = jnp.maximum(time_step - (self.window - 1), 0) if self.window else jnp.zeros_like(time_step)
        kept = ((self.prompt >= first[:, None]) & (self.prompt < time_step[:, None])).sum(axis=1)
        return (kept == time_step - first) & ((capacity == self.window) | (time_step + count <= capacity))

    def place(self, tokens: Tokens) -> tuple[Self, Placement]:
        if self.generated is None:
            return self._place_in_prompt(tokens)
        if self.lineage is None and self.ancestors is None:
            table, placement = self._place_in_own(tokens)
        elif tokens.position.shape[1] != 1:
            raise ValueError(f"a cache that is forked into beams takes 1 token a step, got {tokens.position.shape[1]}")
        else:
            table, placement = self._place_by_step(tokens) if self.lineage is None else self._place_in_shared(tokens)
        prompt = self._before(tokens.regroup(len(self.prompt)).position[:, :1])
        return table.replace(prompt=prompt), placement.replace(prompt=_as_tokens(prompt))

    def _before(self, time_step: Int[Array, "batch 1"]) -> Int[Array, "batch prompt"]:
        """Setting the time step back empties the later slots."""
        return jnp.where(self.prompt < time_step, self.prompt, -1)

    def _place_in_prompt(self, tokens: Tokens) -> tuple[Self, Placement]:
        (batch, capacity), real = self.prompt.shape, tokens.segment != 0
        start = tokens.position[:, :1]
        before = self._before(start)
        kept = real & (tokens.position >= start + real.sum(axis=1, keepdims=True) - capacity)
        slots = jnp.where(kept, tokens.position % max(capacity, 1), capacity)
        after = before.at[jnp.arange(batch)[:, None], slots].set(tokens.position, mode="drop")
        if capacity == self.window and real.shape[1] > 1:
            return self.replace(prompt=after), Placement(slots, _as_tokens(before), fresh=tokens)
        return self.replace(prompt=after), Placement(slots, _as_tokens(after))

    def _place_in_own(self, tokens: Tokens) -> tuple[Self, Placement]:
        own, placement = self.replace(prompt=self.generated)._place_in_prompt(tokens)
        return self.replace(generated=own.prompt), placement.replace(generated=placement.prompt)

    def _place_by_step(self, tokens: Tokens) -> tuple[Self, Placement]:
        """Each step has a position and a run of slots, one for each beam. The first empty or the oldest is taken."""
        assert self.generated is not None and self.ancestors is not None
        batch, num_beams, _ = self.ancestors.shape
        rows, step = jnp.arange(batch), self.generated.argmin(axis=1).astype(jnp.int32)
        slots = step[:, None] * num_beams + jnp.arange(num_beams, dtype=jnp.int32)[None]
        generated = self.generated.at[rows, step].set(tokens.regroup(batch).position[:, 0])
        ancestors = self.ancestors.at[rows, :, step].set(slots)
        placement = Placement(slots, _as_tokens(self.prompt), _as_tokens(generated), ancestors=ancestors)
        return self.replace(generated=generated, ancestors=ancestors), placement

    def _place_in_shared(self, tokens: Tokens) -> tuple[Self, Placement]:
        assert self.generated is not None and self.lineage is not None
        batch, num_beams, capacity = self.lineage.shape
        position, lineage = tokens.regroup(batch).position, self.lineage
        if self.window:
            lineage &= self.generated[:, None, :] > position[:, :, None] - self.window
        free = ~lineage.any(axis=1)
        slots = (jnp.cumsum(free, axis=1)[:, None, :] <= jnp.arange(num_beams)[None, :, None]).sum(axis=2)
        lineage |= slots[:, :, None] == jnp.arange(capacity)[None, None, :]
        generated = jnp.where(free, -1, self.generated).at[jnp.arange(batch)[:, None], slots].set(position, mode="drop")
        placement = Placement(slots, _as_tokens(self.prompt), _as_tokens(generated), lineage)
        return self.replace(generated=generated, lineage=lineage), placement


class Stored(struct.PyTreeNode):
    """Keys and values that all of an input's beams share."""

    keys: Float[Array, "batch kv_heads _ _"]
    values: Float[Array, "batch kv_heads slots head_dim"]
    transposed: bool = struct.field(pytree_node=False, default=False)

    def read_only(self) -> Self:
        """The CPU reads keys faster with their slots last. They cannot be written that way."""
        return self if self.transposed else self.replace(keys=self.keys.swapaxes(2, 3), transposed=True)

    def fork(self, num_beams: int, steps: int) -> Self:
        return self.read_only()

    def follow(self, parents: Int[Array, "batch beams"]) -> Self:
        return self

    def write(self, new: "Stored", slots: Int[Array, "batch new"]) -> Self:
        def head(array: Array, new: Array, slots: Array) -> Array:
            return array.at[slots].set(new, mode="drop")

        # Mapped over rows and heads, XLA scatters in place, and neither transposes the cache nor gathers its shards.
        # With a single index, it would copy the cache too.
        write, slots = jax.vmap(jax.vmap(head)), jnp.broadcast_to(slots[:, None], new.keys.shape[:3])
        return self.replace(keys=write(self.keys, new.keys, slots), values=write(self.values, new.values, slots))

    def at(self, tokens: Tokens) -> Keys:
        return Keys(self.keys, self.values, tokens, transposed=self.transposed)

    def extend(self, new: "Stored", placement: Placement, tokens: Tokens) -> tuple[Self, list[Keys]]:
        written = self.write(new, placement.slots)
        if placement.fresh is not None:
            return written, [self.at(tokens), new.at(placement.fresh)]
        return written, [
            written.at(tokens).replace(lineage=placement.lineage, ancestors=placement.ancestors, growing=True)
        ]


class KeyValueCache(struct.PyTreeNode):
    """One self-attention layer's keys and values. With a `window`, it keeps only that many for each beam."""

    window: int | None = struct.field(pytree_node=False)
    looks_ahead: bool = struct.field(pytree_node=False)
    prompt: Stored
    generated: Stored | None = None

    def empty_table(self) -> SlotTable:
        batch, _, capacity, _ = self.prompt.keys.shape
        return SlotTable(self.window, jnp.full((batch, capacity), -1, jnp.int32))

    def _with_generated(self, rows: int, capacity: int) -> Self:
        (_, kv_heads, _, head_dim), dtype = self.prompt.values.shape, self.prompt.values.dtype
        shape = (rows, kv_heads, capacity, head_dim)
        empty = Stored(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
        return self.replace(prompt=self.prompt.read_only(), generated=empty)

    def fork(self, num_beams: int, steps: int) -> Self:
        return self._with_generated(len(self.prompt.keys), _generated_capacity(self.window, num_beams, steps))

    def split(self, count: int, steps: int) -> Self:
        return self._with_generated(len(self.prompt.keys) * count, _generated_capacity(self.window, 1, steps))

    def follow(self, parents: Int[Array, "batch beams"]) -> Self:
        return self

    def extend(self, new: Stored, placement: Placement) -> tuple[Self, list[Keys]]:
        """Writes the new keys and values, and returns all that their queries may read."""
        if self.generated is None or placement.generated is None:
            prompt, parts = self.prompt.extend(new, placement, placement.prompt)
            return self.replace(prompt=prompt), parts
        new = jax.tree.map(lambda array: regroup(array, len(placement.slots), axis=2), new)
        generated, parts = self.generated.extend(new, placement, placement.generated)
        return self.replace(generated=generated), [self.prompt.at(placement.prompt), *parts]
