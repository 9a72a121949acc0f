"""A decoder's cached states: an immutable pytree whose every leaf leads with the inputs, or with their beams."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ..attention.biases import DenseBias
from ..checks import refuse
from ..tokens import Tokens
from .keys import KeyValueCache, Stored
from .slots import SlotTable


class Source(struct.PyTreeNode):
    """What cross-attention needs of each input beside its keys. Beams share it."""

    tokens: Tokens
    biases: Float[Array, "batch #heads #target source"] | None

    def fork(self, num_beams: int, steps: int) -> Self:
        return self

    def follow(self, parents: Int[Array, "batch beams"]) -> Self:
        return self

    @property
    def bias_rows(self) -> int | None:
        """How many target positions the biases cover. None: all."""
        return None if self.biases is None or self.biases.shape[2] == 1 else self.biases.shape[2]

    def bias_at(self, tokens: Tokens) -> DenseBias | None:
        """Each query's biases, taken at its own position."""
        if self.biases is None or self.bias_rows is None:
            return None if self.biases is None else DenseBias(self.biases)
        position = tokens.regroup(len(self.biases)).position[:, None, :, None]
        # Only padding is clipped: a real token past the table is a fault.
        return DenseBias(jnp.take_along_axis(self.biases, position, axis=2, mode="clip"))


def key_value_caches(layers: Any) -> list[KeyValueCache]:
    nodes = jax.tree.leaves(layers, is_leaf=lambda node: isinstance(node, KeyValueCache))
    return [node for node in nodes if isinstance(node, KeyValueCache)]


class DecoderStates(struct.PyTreeNode):
    """What `extend_step` reads and returns.

    Attributes:
        time_step: How many tokens each row holds. Before a search, lowering it rolls the row back.
        max_length: How many it may hold.
        tables: One for each window among the layers (0: no window).
    """

    time_step: Int[Array, " rows"]
    max_length: Int[Array, " rows"]
    tables: dict[int, SlotTable]
    layers: tuple[Any, ...]
    source: Source | None

    @property
    def looks_ahead(self) -> bool:
        """Whether tokens that are fed together can see later ones."""
        return any(cache.looks_ahead for cache in key_value_caches(self.layers))

    def rewind(self, count: Int[Array, " rows"]) -> Self:
        """Forgets each row's last `count` tokens, which were fed since the cache was split."""
        nodes = jax.tree.leaves(self.layers, is_leaf=lambda node: isinstance(node, KeyValueCache | Stored))
        if self.looks_ahead or not all(isinstance(node, KeyValueCache | Stored) for node in nodes):
            raise ValueError(
                "prompt lookup cannot take tokens back from a mask that looks ahead, or a layer's own state"
            )
        for window, table in self.tables.items():
            if table.generated is not None and table.generated.shape[1] == window:
                raise ValueError(f"prompt lookup needs max_new_tokens well below the model's window of {window} keys")
        return self.replace(time_step=self.time_step - count)

    def room(self, wanted: Int[Array, " rows"], held: Int[Array, " rows"]) -> Int[Array, " rows"]:
        """How many of the wanted steps each row can take. A search asks this before it starts."""
        if held.shape != self.time_step.shape:
            raise ValueError(f"the cache has {len(self.time_step)} rows, and the prefix {len(held)}")
        astray = self.time_step != held
        message = "row {row}'s cache holds {value} tokens, not all but the last of its prefix; prefill with lengths - 1"
        refuse(astray, message, self.time_step)
        return jnp.where(astray | self._lost(jnp.zeros_like(held)), 0, self._steps(wanted))

    def _steps(self, wanted: Int[Array, " rows"]) -> Int[Array, " rows"]:
        steps = jnp.minimum(wanted, self.max_length - self.time_step)
        if self.source is None or (rows := self.source.bias_rows) is None:
            return steps
        end = self.time_step + steps
        refuse(end > rows, f"row {{row}} needs {{value}} rows of cross_attention_logit_biases, which has {rows}", end)
        return jnp.minimum(steps, rows - self.time_step)

    def faults(self, count: Int[Array, " rows"]) -> Bool[Array, " rows"]:
        """The rows that cannot take `count` more tokens. Raises if that is concrete."""
        end, faults = self.time_step + count, self._steps(count) < count
        refuse(
            faults, "row {row} would hold {value} tokens, more than max_sequence_length or the model's positions", end
        )
        return faults | self._lost(count)

    def _lost(self, count: Int[Array, " rows"]) -> Bool[Array, " rows"]:
        faults = jnp.zeros(count.shape, bool)
        for table in self.tables.values():
            if table.generated is None:
                lost = ~table.holds(self.time_step, count)
                message = "row {row} cannot go on from time step {value}: its cache is full or lacks the keys before it"
                refuse(lost, message, self.time_step)
                faults |= lost
        return faults
