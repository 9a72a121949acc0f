"""Where weights and cached keys lie on a mesh: heads and hidden features are split over the axis named "model"."""

import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from .attention.layer import Attention
from .cache.keys import Stored
from .feed_forward import FeedForward

MODEL_AXIS = "model"
_Tree = TypeVar("_Tree")


def _divides(mesh: Mesh, size: int) -> bool:
    return MODEL_AXIS in mesh.shape and size % mesh.shape[MODEL_AXIS] == 0


def _split(layer: Any, mesh: Mesh) -> Iterator[tuple[nnx.Variable | None, int]]:
    """The first projections are split by output and the last by input, so a layer needs one sum across devices."""
    if isinstance(layer, Attention) and _divides(mesh, layer.kv_heads):
        first, last = (layer.query, layer.key_value) if layer.cross else (layer.qkv,), layer.output
    elif isinstance(layer, FeedForward):
        first, last = (layer.gate_up if layer.config.gated else layer.up,), layer.down
    else:
        return
    yield from (pair for linear in first for pair in ((linear.weight, linear.weight.output_axis), (linear.bias, 0)))
    yield last.weight, 1 - last.weight.output_axis


def weight_shardings(model: nnx.Module, mesh: Mesh) -> list[tuple[nnx.Variable, Any]]:
    """Each of the model's variables, with the places of its arrays. What does not divide is replicated."""
    nodes = [node for _, node in nnx.iter_graph(model)]
    axes = {id(variable): axis for node in nodes for variable, axis in _split(node, mesh)}

    def place(axis: int | None, array: Array) -> NamedSharding:
        split = [*[None] * axis, MODEL_AXIS] if axis is not None and _divides(mesh, array.shape[axis]) else []
        return NamedSharding(mesh, PartitionSpec(*split))

    variables = [node for node in nodes if isinstance(node, nnx.Variable)]
    return [(one, jax.tree.map(functools.partial(place, axes.get(id(one))), one.get_value())) for one in variables]


def by_heads(tree: _Tree, mesh: Mesh | None) -> _Tree:
    """Inside jit, splits the keys and values of a state by head, and replicates the rest."""
    if mesh is None:
        return tree

    def place(node: Any) -> Any:
        split = isinstance(node, Stored) and _divides(mesh, node.keys.shape[1])
        spec = PartitionSpec(None, MODEL_AXIS) if split else PartitionSpec()
        return jax.lax.with_sharding_constraint(node, NamedSharding(mesh, spec))

    return jax.tree.map(place, tree, is_leaf=lambda node: isinstance(node, Stored))
