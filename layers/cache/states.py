"""A decoder's cached states: an immutable pytree whose every leaf leads with the inputs, or with their beams."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from ..checks import AnyArray, refuse
from .cells import CellTable
from .keys import KeyValueCache, Stored
from .source import SourceState


def key_value_caches(layers: Any) -> list[KeyValueCache]:
    """The self-attention caches among the layers' states."""
    nodes = jax.tree.leaves(layers, is_leaf=lambda node: isinstance(node, KeyValueCache))
    return [node for node in nodes if isinstance(node, KeyValueCache)]


def out_of_step(time_step: Int[AnyArray, " rows"], held: Int[AnyArray, " inputs"]) -> Bool[AnyArray, " rows"]:
    """The rows whose cache does not hold the `held` tokens that a search expects. Raises if that is concrete."""
    if held.shape != time_step.shape:
        raise ValueError(f"the cache has {len(time_step)} rows, and the prefix {len(held)}")
    astray = time_step != held
    message = "row {row}'s cache holds {value} tokens, not all but the last of its prefix; prefill with lengths - 1"
    refuse(astray, message, time_step)
    return astray


class DecoderStates(struct.PyTreeNode):
    """What `extend_step` reads and returns.

    Attributes:
        time_step: How many tokens each row holds. Before a search, lowering it rolls the row back.
        max_length: How many it may hold.
        tables: One for each window among the layers (0: no window).
    """

    time_step: Int[Array, " rows"]
    max_length: Int[Array, " rows"]
    tables: dict[int, CellTable]
    layers: tuple[Any, ...]
    source: SourceState | None

    @property
    def looks_ahead(self) -> bool:
        """Whether tokens that are fed together can see later ones."""
        return any(cache.looks_ahead for cache in key_value_caches(self.layers))

    def rewind(self, count: Int[AnyArray, " rows"]) -> "DecoderStates":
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

    def room(self, wanted: Int[AnyArray, " inputs"], held: Int[AnyArray, " inputs"]) -> Int[Array, " inputs"]:
        """How many of the wanted steps each row can take. A search asks this before it starts."""
        unusable = out_of_step(self.time_step, held) | self._lacks_cells(jnp.zeros_like(held))
        return jnp.where(unusable, 0, self._steps_allowed(wanted))

    def faults(self, count: Int[AnyArray, " rows"]) -> Bool[Array, " rows"]:
        """The rows that cannot take `count` more tokens. Raises if that is concrete."""
        too_long = self._steps_allowed(count) < count
        message = "row {row} would hold {value} tokens, more than max_sequence_length or the model's positions"
        refuse(too_long, message, self.time_step + count)
        return too_long | self._lacks_cells(count)

    def _steps_allowed(self, wanted: Int[AnyArray, " rows"]) -> Int[Array, " rows"]:
        """How many of the wanted steps fit under `max_length` and in the table of biases."""
        steps = jnp.minimum(wanted, self.max_length - self.time_step)
        covered = None if self.source is None else self.source.bias_rows
        if covered is None:
            return steps
        end = self.time_step + steps
        message = f"row {{row}} needs {{value}} rows of cross_attention_logit_biases, which has {covered}"
        refuse(end > covered, message, end)
        return jnp.minimum(steps, covered - self.time_step)

    def _lacks_cells(self, count: Int[AnyArray, " rows"]) -> Bool[Array, " rows"]:
        """The rows whose prompt part has dropped a key that `count` more tokens need, or has no room for theirs."""
        faults = jnp.zeros(count.shape, bool)
        for table in self.tables.values():
            if table.generated is None:
                lacking = ~table.holds(self.time_step, count)
                message = "row {row} cannot go on from time step {value}: its cache is full or lacks the keys before it"
                refuse(lacking, message, self.time_step)
                faults |= lacking
        return faults
