"""Where weights and cached keys lie on a mesh: heads, features and vocabulary are split over its axis "model"."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .attention.layer import Attention
from .cache.keys import Stored
from .feed_forward import FeedForward, GatesApart
from .models.stack import TokenStack

MODEL_AXIS = "model"


def _placed(mesh: Mesh, axis: int | None, array: Any) -> NamedSharding:
    """An array's place when it is split on `axis`. With no axis, or one that does not divide, it is replicated."""
    if axis is None or not _divides(mesh, array.shape[axis]):
        return NamedSharding(mesh, PartitionSpec())
    whole_axes = [None] * axis
    return NamedSharding(mesh, PartitionSpec(*whole_axes, MODEL_AXIS))


def _divides(mesh: Mesh, size: int) -> bool:
    return MODEL_AXIS in mesh.shape and size % mesh.shape[MODEL_AXIS] == 0


def _axes_to_split(layer: Any, mesh: Mesh) -> dict[int, int]:
    """The axis to split, by the id of each of a layer's variables.

    The first projections are split by output and the last by input, so a layer needs one sum across devices.
    """
    if isinstance(layer, TokenStack):
        return {id(table): 0 for table in (layer.embedding, getattr(layer, "head", None)) if table is not None}
    if isinstance(layer, Attention) and _divides(mesh, layer.kv_heads):
        first = [layer.query, layer.key_value] if layer.cross else [layer.qkv]
        last = layer.output
    elif isinstance(layer, FeedForward):
        fused = layer.gate_up if layer.config.gated else layer.up
        first = [fused.gate, fused.up] if isinstance(fused, GatesApart) else [fused]
        last = layer.down
    else:
        return {}
    axes = {id(last.weight): 1}
    for linear in first:
        axes[id(linear.weight)] = 0
        if linear.bias is not None:
            axes[id(linear.bias)] = 0
    return axes


def weight_shardings(model: nnx.Module, mesh: Mesh) -> list[tuple[nnx.Variable, Any]]:
    """Each of the model's variables, with the places of its arrays. What does not divide is replicated."""
    nodes = [node for _, node in nnx.iter_graph(model)]
    axes = {}
    for node in nodes:
        axes |= _axes_to_split(node, mesh)
    shardings = []
    for node in nodes:
        if isinstance(node, nnx.Variable):
            place = functools.partial(_placed, mesh, axes.get(id(node)))
            shardings.append((node, jax.tree.map(place, node.get_value())))
    return shardings


def _gated_layers(model: nnx.Module) -> list[FeedForward]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, FeedForward) and node.config.gated]


def _is_cut_by_output(array: Any) -> bool:
    spec = getattr(getattr(array, "sharding", None), "spec", ())
    return tuple(spec)[:1] == (MODEL_AXIS,) and array.sharding.mesh.shape[MODEL_AXIS] > 1


def _whole(array: Any) -> Any:
    return jax.device_put(array, NamedSharding(array.sharding.mesh, PartitionSpec()))


def _half(index: int, array: Any) -> Any:
    half = jnp.split(_whole(array), 2)[index]
    return jax.device_put(half, _placed(array.sharding.mesh, 0, half))


def _joined(first: Any, second: Any) -> Any:
    both = jnp.concat([_whole(first), _whole(second)])
    return jax.device_put(both, _placed(first.sharding.mesh, 0, both))


def set_gates_apart(model: nnx.Module) -> None:
    """For decoding, halves each `gate_up` that a mesh has cut, which leaves gates and values on different devices."""
    for layer in _gated_layers(model):
        if not isinstance(layer.gate_up, GatesApart) and all(map(_is_cut_by_output, jax.tree.leaves(layer.gate_up))):
            halves = [jax.tree.map(functools.partial(_half, index), layer.gate_up) for index in range(2)]
            layer.gate_up = GatesApart(*halves)


def join_gates(model: nnx.Module) -> None:
    """Undoes `set_gates_apart`, for a model that is to be trained or saved."""
    for layer in _gated_layers(model):
        if isinstance(layer.gate_up, GatesApart):
            layer.gate_up = jax.tree.map(_joined, layer.gate_up.gate, layer.gate_up.up)


def gathered[Tree](logits: Tree) -> Tree:
    """Inside jit, gives each device of a mesh all the logits, in one exchange."""
    mesh = jax.typeof(logits).sharding.mesh
    return logits if mesh.empty else jax.lax.with_sharding_constraint(logits, NamedSharding(mesh, PartitionSpec()))


def by_heads[Tree](tree: Tree, mesh: Mesh | None) -> Tree:
    """Inside jit, splits the keys and values of a state by head, and replicates the rest."""
    if mesh is None:
        return tree

    def place(node: Any) -> Any:
        if isinstance(node, Stored):
            # Counted from the end, because caches may be stacked on leading axes.
            heads_axis = node.keys.ndim - 3
            return jax.lax.with_sharding_constraint(node, _placed(mesh, heads_axis, node.keys))
        return jax.lax.with_sharding_constraint(node, _placed(mesh, None, node))

    return jax.tree.map(place, tree, is_leaf=lambda node: isinstance(node, Stored))


def bytes_per_device(tree: Any, mesh: Mesh | None) -> int:
    """What each device holds of a state, or of its outline, under `by_heads`."""

    def size(node: Any) -> int:
        whole = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(node))
        if mesh is not None and isinstance(node, Stored) and _divides(mesh, node.keys.shape[-3]):
            return whole // mesh.shape[MODEL_AXIS]
        return whole

    return sum(map(size, jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Stored))))
