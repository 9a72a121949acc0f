"""Finds the whole copies of a model on a mesh. Each decodes its share of the rows, and never waits for another."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ...decoding.model import Model, ModelSpec
from ...decoding.partition import Partitioned, Skeleton, map_arrays
from ...layers.sharding import set_gates_apart, weight_shardings


@dataclasses.dataclass(frozen=True)
class Replica:
    """A model as an argument of compiled programs, and the devices that it spans. With no mesh, JAX places the work.

    Attributes:
        origin: The weights as the caller holds them, by which they are recognised in a later call.
    """

    model: Partitioned
    origin: Partitioned
    spec: ModelSpec
    mesh: Mesh | None = None


def outside_mesh[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Runs a function outside a training loop's `jax.set_mesh`, under which every program spans that whole mesh."""

    @functools.wraps(function)
    def wrapped(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with jax.set_mesh(None):
            return function(*arguments, **options)

    return wrapped


def check_mesh(mesh: Any) -> None:
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {mesh!r:.60}")


def _mesh_of(array: Any) -> Any:
    return getattr(getattr(array, "sharding", None), "mesh", None)


def _modules(model: Any) -> list[nnx.Module]:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module))
    return [node for node in nodes if isinstance(node, nnx.Module)]


def without_dropout(model: Any) -> Any:
    """A view of the same weights, whose NNX modules are in evaluation mode."""
    view = map_arrays(lambda array: array, model)
    for module in _modules(view):
        module.eval()
    return view


@functools.lru_cache(maxsize=16)
def _skeleton_without_dropout(skeleton: Skeleton) -> Skeleton:
    """Walking a model's modules takes longer than several steps, so it is done once for each structure."""
    stand_ins = [np.zeros(()) for leaf in skeleton.leaves if leaf is None]
    return Partitioned.of(without_dropout(Partitioned(stand_ins, skeleton).whole())).skeleton


def _pinned(array: Any) -> jax.Array:
    """Restoring a checkpoint pins weights to their device, and JAX compiles apart for pinned and unpinned ones."""
    if not isinstance(array, jax.Array):
        return jax.device_put(array, jax.local_devices()[0])
    # A fraction of the time that `device_put` takes.
    return array if array.committed else jax.make_array_from_single_device_arrays(array.shape, array.sharding, [array])


def _placed(view: Any, mesh: Mesh) -> Partitioned:
    """The view's weights on the mesh. Those that already lie there are shared, but for gates that are cut apart."""
    for module in _modules(view):
        for variable, sharding in weight_shardings(module, mesh):
            if any(_mesh_of(leaf) != mesh for leaf in jax.tree.leaves(variable)):
                variable.set_value(jax.device_put(variable.get_value(), sharding))
        set_gates_apart(module)
    whole = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(
        lambda leaf: leaf if _mesh_of(leaf) == mesh else jax.device_put(leaf, whole), Partitioned.of(view)
    )


def _on_part(array: Any, mesh: Mesh) -> jax.Array:
    """The array's shards on these devices as a whole array. Nothing is copied."""
    shards = {shard.device: shard.data for shard in array.addressable_shards}
    sharding = NamedSharding(mesh, array.sharding.spec)
    return jax.make_array_from_single_device_arrays(array.shape, sharding, [shards[one] for one in mesh.devices.flat])


def _parts(model: Partitioned, mesh: Mesh) -> list[Mesh]:
    """The mesh, cut along each axis that splits no weight."""
    used = set(jax.tree.leaves([tuple(array.sharding.spec) for array in model.arrays]))
    parts = [mesh.devices]
    for axis, name in enumerate(mesh.axis_names):
        if name not in used:
            parts = [piece for part in parts for piece in np.split(part, part.shape[axis], axis)]
    return [Mesh(part, mesh.axis_names) for part in parts]


def replicas(model: Model, mesh: Mesh | None) -> list[Replica]:
    """This process's copies of a model. Weights that lie on a mesh of the same devices stay as they are."""
    given = Partitioned.of(model)
    origin = given.replace(skeleton=_skeleton_without_dropout(given.skeleton))
    own = next(filter(None, map(_mesh_of, origin.arrays)), None)
    if mesh is None or (own is not None and set(own.devices.flat) == set(mesh.devices.flat)):
        mesh = own
    if mesh is None:
        return [Replica(jax.tree.map(_pinned, origin), origin, model.spec)]
    weights = _placed(origin.whole(), mesh)
    if any(len({device.process_index for device in part.devices.flat}) > 1 for part in _parts(weights, mesh)):
        # Processes decode apart, so each needs all the weights.
        weights = jax.device_put(weights, NamedSharding(mesh, PartitionSpec()))
    local = [part for part in _parts(weights, mesh) if part.local_devices]
    copies = [jax.tree.map(functools.partial(_on_part, mesh=part), weights) for part in local]
    return [Replica(copy, origin, model.spec, part) for copy, part in zip(copies, local, strict=True)]
