"""Finds the whole copies of a model on a mesh. Each decodes its share of the rows, and never waits for another."""

import contextlib
import dataclasses
import functools
import os
import pathlib
import resource
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ...layers.models.whole import Model
from ...layers.sharding import weight_shardings

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Replica:
    """A model, and the devices that it spans. With no mesh, JAX places the work."""

    model: Model
    mesh: Mesh | None = None


def device_memory() -> int:
    """In bytes. On the CPU, the machine's, or less if a container or `ulimit` caps it."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(pathlib.Path("/sys/fs/cgroup", name).read_text()))
    return min(limit for limit in limits if limit > 0)


def outside_mesh(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Under a training loop's `jax.set_mesh`, every program would have to span that whole mesh."""

    @functools.wraps(function)
    def wrapped(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        with jax.set_mesh(None):
            return function(*arguments, **options)

    return wrapped


def check_mesh(mesh: Any) -> None:
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {mesh!r:.60}")


def _mesh_of(array: Any) -> Any:
    return getattr(getattr(array, "sharding", None), "mesh", None)


def _placed(model: Model, mesh: Mesh) -> Model:
    """A copy that shares the weights which already lie on the mesh."""
    model = jax.tree.map(lambda leaf: leaf, model)
    for variable, sharding in weight_shardings(model, mesh):
        if any(_mesh_of(leaf) != mesh for leaf in jax.tree.leaves(variable)):
            variable.set_value(jax.device_put(variable.get_value(), sharding))
    whole = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda leaf: leaf if _mesh_of(leaf) == mesh else jax.device_put(leaf, whole), model)


def _view(array: Any, mesh: Mesh) -> jax.Array:
    """The array's shards on these devices as a whole array. Nothing is copied."""
    shards = {shard.device: shard.data for shard in array.addressable_shards}
    sharding = NamedSharding(mesh, array.sharding.spec)
    return jax.make_array_from_single_device_arrays(array.shape, sharding, [shards[one] for one in mesh.devices.flat])


def _local_meshes(model: Model, mesh: Mesh) -> list[Mesh]:
    """The mesh, cut along each axis that splits no weight."""
    used = set(jax.tree.leaves([tuple(leaf.sharding.spec) for leaf in jax.tree.leaves(model)]))
    parts = [mesh.devices]
    for axis, name in enumerate(mesh.axis_names):
        if name not in used:
            parts = [piece for part in parts for piece in np.split(part, part.shape[axis], axis)]
    return [Mesh(part, mesh.axis_names) for part in parts]


def replicas(model: Model, mesh: Mesh | None) -> list[Replica]:
    """This process's. Weights that lie on a mesh of the same devices stay as they are, and others are placed."""
    own = next(filter(None, map(_mesh_of, jax.tree.leaves(model))), None)
    if mesh is None or (own is not None and set(own.devices.flat) == set(mesh.devices.flat)):
        mesh = own
    if mesh is None:
        return [Replica(model)]
    model = _placed(model, mesh)
    if any(len({device.process_index for device in part.devices.flat}) > 1 for part in _local_meshes(model, mesh)):
        # Processes decode apart, so each needs all the weights.
        model = jax.device_put(model, NamedSharding(mesh, PartitionSpec()))
    local = [part for part in _local_meshes(model, mesh) if part.local_devices]
    return [Replica(jax.tree.map(functools.partial(_view, mesh=part), model), part) for part in local]
