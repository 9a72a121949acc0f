"""Carries what attention observed in one step out through the layers' states."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from .dense import Keys


class Observed(struct.PyTreeNode):
    """An attention layer's new state, with its logits: -inf where a key is hidden or a cell is empty."""

    state: Any
    logits: Float[Array, "rows heads cells"]
    positions: Int[Array, "rows cells"]
    cross: bool = struct.field(pytree_node=False)

    @classmethod
    def of(
        cls, state: Any, logits: Float[Array, "batch kv_heads group beams cells"], parts: Sequence[Keys], cross: bool
    ) -> "Observed":
        """A step's logits over `parts`, with a row for each beam."""
        batch, _, _, num_beams, cells = logits.shape
        rows = batch * num_beams
        positions = [jnp.repeat(part.tokens.position, rows // len(part.keys), axis=0) for part in parts]
        by_row = jnp.moveaxis(logits, 3, 1).reshape(rows, -1, cells)
        return cls(state=state, logits=by_row, positions=jnp.concat(positions, axis=1), cross=cross)


def _stack_layers(arrays: list[Array], fill: float | int) -> Array:
    """The layers' arrays on axis 1, padded with `fill`: layers with different windows differ in their cells."""
    width = max(array.shape[-1] for array in arrays)
    padded = []
    for array in arrays:
        padding = [(0, 0)] * (array.ndim - 1) + [(0, width - array.shape[-1])]
        padded.append(jnp.pad(array, padding, constant_values=fill))
    return jnp.stack(padded, axis=1)


def collect(layers: Any) -> tuple[Any, dict[str, Array]]:
    """The plain states, and what all the attention layers observed.

    That is `attention_logits [rows, layers, heads, cells]`, each cell's `attention_positions [rows, layers, cells]`
    and `cross_attention_logits [rows, layers, heads, source]`, as far as the model has such layers.
    """
    nodes, structure = jax.tree.flatten(layers, is_leaf=lambda node: isinstance(node, Observed))
    own = [node for node in nodes if isinstance(node, Observed) and not node.cross]
    cross = [node for node in nodes if isinstance(node, Observed) and node.cross]
    observed = {}
    if own:
        observed["attention_logits"] = _stack_layers([node.logits for node in own], -jnp.inf)
        observed["attention_positions"] = _stack_layers([node.positions for node in own], -1)
    if cross:
        observed["cross_attention_logits"] = _stack_layers([node.logits for node in cross], -jnp.inf)
    states = [node.state if isinstance(node, Observed) else node for node in nodes]
    return jax.tree.unflatten(structure, states), observed
