"""Carries one step's attention scores out through the layers' states."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from .dense import Keys


class Observed(struct.PyTreeNode):
    """An attention layer's new state, with its logits: -inf where a key is hidden or a slot is empty."""

    state: Any
    logits: Float[Array, "rows heads keys"]
    positions: Int[Array, "rows keys"]
    cross: bool = struct.field(pytree_node=False)

    @classmethod
    def of(
        cls, state: Any, logits: Float[Array, "batch kv_heads group beams keys"], parts: Sequence[Keys], cross: bool
    ) -> Self:
        logits = jnp.moveaxis(logits, 3, 1)
        rows = logits.shape[0] * logits.shape[1]
        positions = [jnp.repeat(part.tokens.position, rows // len(part.keys), axis=0) for part in parts]
        return cls(state, logits.reshape(rows, -1, logits.shape[-1]), jnp.concat(positions, axis=1), cross)


def _stack(arrays: list[Array], fill: float) -> Array:
    """Layers with different windows have different numbers of slots."""
    width = max(array.shape[-1] for array in arrays)
    padding = [[(0, 0)] * (array.ndim - 1) + [(0, width - array.shape[-1])] for array in arrays]
    return jnp.stack([jnp.pad(a, pad, constant_values=fill) for a, pad in zip(arrays, padding, strict=True)], axis=1)


def collect(layers: Any) -> tuple[Any, dict[str, Array]]:
    """The plain states, and the scores of all the attention layers.

    Those are `attention_logits [rows, layers, heads, slots]`, each slot's `attention_positions [rows, layers, slots]`
    and `cross_attention_logits [rows, layers, heads, source]`, as far as the model has such layers.
    """
    nodes, structure = jax.tree.flatten(layers, is_leaf=lambda node: isinstance(node, Observed))
    found = {}
    if own := [node for node in nodes if isinstance(node, Observed) and not node.cross]:
        found["attention_logits"] = _stack([node.logits for node in own], -jnp.inf)
        found["attention_positions"] = _stack([node.positions for node in own], -1)
    if cross := [node.logits for node in nodes if isinstance(node, Observed) and node.cross]:
        found["cross_attention_logits"] = _stack(cross, -jnp.inf)
    return jax.tree.unflatten(structure, [node.state if isinstance(node, Observed) else node for node in nodes]), found
