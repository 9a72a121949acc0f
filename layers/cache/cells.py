"""Which cell each key goes to, and which cells each beam reads. Beam search only permutes this table.

Before a search, tokens go to the prompt part, one copy for each input. `fork` adds a generated part that all of an
input's beams write to. Each new token takes the lowest cell that no live beam descends from, so the cells in use stay
near the front, and number far fewer than beams × steps. A mask over them costs the square of the beams, so wide beams
keep their ancestors' cells as indices. Rows that never change parent (samples, or continuations to score) are `split`
instead: each gets a generated part of its own, which fills as a prompt does.
"""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from ..checks import AnyArray
from ..kernels import platform
from ..tokens import Tokens


def cells_for(tokens: int, window: int | None) -> int:
    """How many cells one sequence needs for so many tokens."""
    return tokens if window is None else min(tokens, window)


def with_cells_for(array: Array, axis: int, window: int | None, steps: int, more_steps: int, fill: int = 0) -> Array:
    """An array whose `axis` has the cells for `steps`, padded to those for `more_steps`."""
    size = array.shape[axis]
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, size // cells_for(steps, window) * cells_for(more_steps, window) - size)
    return jnp.pad(array, padding, constant_values=fill)


def _as_tokens(positions: Int[Array, "batch cells"]) -> Tokens:
    return Tokens(position=positions, segment=(positions >= 0).astype(jnp.int32))


def _lowest_free_cells(free: Bool[Array, "batch cells"], count: int) -> Int[Array, "batch count"]:
    """The first `count` free cells of each row. The nth comes after all the cells with at most n free ones so far."""
    free_so_far = jnp.cumsum(free, axis=1)
    return (free_so_far[:, None, :] <= jnp.arange(count)[None, :, None]).sum(axis=2)


class Placement(struct.PyTreeNode):
    """Where one call's tokens go and what its queries then read: worked out once for all the layers of a window.

    Attributes:
        cells: Past the end for a token that is not kept.
        fresh: Set when the tokens are read directly, because writing them could overwrite keys that they need.
    """

    cells: Int[Array, "rows new"]
    prompt: Tokens
    generated: Tokens | None = None
    lineage: Bool[Array, "batch beams generated"] | None = None
    ancestors: Int[Array, "batch beams steps"] | None = None
    fresh: Tokens | None = None


class CellTable(struct.PyTreeNode):
    """The absolute position in each cell (-1: empty), and which generated cells each beam descends from."""

    window: int | None = struct.field(pytree_node=False)
    prompt: Int[Array, "batch prompt"]
    generated: Int[Array, "rows generated"] | None = None
    lineage: Bool[Array, "batch beams generated"] | None = None
    ancestors: Int[Array, "batch beams steps"] | None = None

    @property
    def has_beams(self) -> bool:
        """Whether the table was forked, so that its rows can change parent."""
        return self.lineage is not None or self.ancestors is not None

    def fork(self, num_beams: int, steps: int) -> "CellTable":
        """The table with a generated part that each input's beams share."""
        batch = len(self.prompt)
        kept_steps = cells_for(steps, self.window)
        if num_beams >= platform.current().wide_beams:
            table = self._with_generated(batch, kept_steps)
            return table.replace(ancestors=jnp.zeros((batch, num_beams, kept_steps), jnp.int32))
        capacity = num_beams * kept_steps
        return self._with_generated(batch, capacity).replace(lineage=jnp.zeros((batch, num_beams, capacity), bool))

    def split(self, count: int, steps: int) -> "CellTable":
        """The table with a generated part for each of an input's `count` rows."""
        return self._with_generated(len(self.prompt) * count, cells_for(steps, self.window))

    def grow(self, steps: int, more_steps: int) -> "CellTable":
        """The table with a larger generated part, in which every key keeps its cell."""

        def padded(array: Array | None, fill: int = 0) -> Array | None:
            return None if array is None else with_cells_for(array, -1, self.window, steps, more_steps, fill)

        return self.replace(
            generated=padded(self.generated, -1), lineage=padded(self.lineage), ancestors=padded(self.ancestors)
        )

    def follow(self, parents: Int[AnyArray, "batch beams"]) -> "CellTable":
        """The table in which each beam has its parent's ancestors."""
        if self.lineage is not None:
            return self.replace(lineage=jnp.take_along_axis(self.lineage, parents[:, :, None], axis=1))
        if self.ancestors is not None:
            return self.replace(ancestors=jnp.take_along_axis(self.ancestors, parents[:, :, None], axis=1))
        return self

    def holds(self, time_step: Int[AnyArray, " batch"], count: Int[AnyArray, " batch"]) -> Bool[Array, " batch"]:
        """Whether the prompt part has each key that `count` more tokens need, and room for their own."""
        capacity = self.prompt.shape[1]
        first = jnp.maximum(time_step - (self.window - 1), 0) if self.window else jnp.zeros_like(time_step)
        kept = ((self.prompt >= first[:, None]) & (self.prompt < time_step[:, None])).sum(axis=1)
        has_keys = kept == time_step - first
        has_room = (capacity == self.window) | (time_step + count <= capacity)
        return has_keys & has_room

    def place(self, tokens: Tokens) -> tuple["CellTable", Placement]:
        """The table with `tokens` in it, and where they went."""
        if self.generated is None:
            return self._place_in_prompt(tokens)
        length = tokens.position.shape[1]
        if self.has_beams and length != 1:
            raise ValueError(f"a cache that is forked into beams takes 1 token a step, got {length}")
        if self.lineage is not None:
            table, placement = self._place_in_shared(tokens)
        elif self.ancestors is not None:
            table, placement = self._place_by_step(tokens)
        else:
            table, placement = self._place_in_own(tokens)
        prompt = self._prompt_before(tokens.regroup(len(self.prompt)).position[:, :1])
        return table.replace(prompt=prompt), placement.replace(prompt=_as_tokens(prompt))

    def _with_generated(self, rows: int, capacity: int) -> "CellTable":
        if self.generated is not None:
            raise ValueError("this cache is already forked into beams; search from the one that prefill gave")
        return self.replace(generated=jnp.full((rows, capacity), -1, jnp.int32))

    def _prompt_before(self, time_step: Int[Array, "batch 1"]) -> Int[Array, "batch prompt"]:
        """The prompt part without the positions from `time_step` on, which a row that was rolled back still has."""
        return jnp.where(self.prompt < time_step, self.prompt, -1)

    def _place_in_prompt(
        self, tokens: Tokens, origin: Int[Array, "batch 1"] | int = 0
    ) -> tuple["CellTable", Placement]:
        """A token's cell is its position less the `origin`, modulo the capacity."""
        batch, capacity = self.prompt.shape
        real = tokens.real
        start = tokens.position[:, :1]
        before = self._prompt_before(start)
        end = start + real.sum(axis=1, keepdims=True)
        kept = real & (tokens.position >= end - capacity)
        cells = jnp.where(kept, (tokens.position - origin) % max(capacity, 1), capacity)
        after = before.at[jnp.arange(batch)[:, None], cells].set(tokens.position, mode="drop")
        may_overwrite = capacity == self.window and real.shape[1] > 1
        if may_overwrite:
            return self.replace(prompt=after), Placement(cells=cells, prompt=_as_tokens(before), fresh=tokens)
        return self.replace(prompt=after), Placement(cells=cells, prompt=_as_tokens(after))

    def _place_in_own(self, tokens: Tokens) -> tuple["CellTable", Placement]:
        """Each row's generated part fills as a prompt does. It starts at its first cell, so that it can grow."""
        assert self.generated is not None
        batch = len(self.prompt)
        prompt = self._prompt_before(tokens.regroup(batch).position[:, :1])
        origin = jnp.repeat(prompt.max(axis=1, keepdims=True, initial=-1) + 1, len(self.generated) // batch, axis=0)
        own, placement = CellTable(self.window, prompt=self.generated)._place_in_prompt(tokens, origin)
        return self.replace(generated=own.prompt), placement.replace(generated=placement.prompt)

    def _place_by_step(self, tokens: Tokens) -> tuple["CellTable", Placement]:
        """Each step has a position and a run of cells, one for each beam. The first empty or the oldest is taken."""
        assert self.generated is not None and self.ancestors is not None
        batch, num_beams, _ = self.ancestors.shape
        rows = jnp.arange(batch)
        step = self.generated.argmin(axis=1).astype(jnp.int32)
        cells = step[:, None] * num_beams + jnp.arange(num_beams, dtype=jnp.int32)[None]
        generated = self.generated.at[rows, step].set(tokens.regroup(batch).position[:, 0])
        ancestors = self.ancestors.at[rows, :, step].set(cells)
        placement = Placement(
            cells=cells, prompt=_as_tokens(self.prompt), generated=_as_tokens(generated), ancestors=ancestors
        )
        return self.replace(generated=generated, ancestors=ancestors), placement

    def _place_in_shared(self, tokens: Tokens) -> tuple["CellTable", Placement]:
        """The beams take the lowest cells that none of them descends from."""
        assert self.generated is not None and self.lineage is not None
        batch, num_beams, capacity = self.lineage.shape
        position = tokens.regroup(batch).position
        lineage = self.lineage
        if self.window:
            lineage &= self.generated[:, None, :] > position[:, :, None] - self.window
        free = ~lineage.any(axis=1)
        cells = _lowest_free_cells(free, num_beams)
        lineage |= cells[:, :, None] == jnp.arange(capacity)[None, None, :]
        generated = jnp.where(free, -1, self.generated)
        generated = generated.at[jnp.arange(batch)[:, None], cells].set(position, mode="drop")
        placement = Placement(
            cells=cells, prompt=_as_tokens(self.prompt), generated=_as_tokens(generated), lineage=lineage
        )
        return self.replace(generated=generated, lineage=lineage), placement
