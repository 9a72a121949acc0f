"""Lets a pytree with leaves that are not arrays, such as an Equinox module, be an argument of a compiled function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import struct


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of the tree with the function applied to its arrays, and its other leaves as they were."""
    return jax.tree.map(lambda leaf: function(leaf) if is_array(leaf) else leaf, tree)


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A tree's structure and its other leaves, with None in the place of each array."""

    structure: Any
    leaves: tuple[Any, ...]

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.structure, self.leaves))

    def __hash__(self) -> int:
        return self._hash


class Partitioned(struct.PyTreeNode):
    """A tree's arrays, which may change without a new compile, and the rest of it, which may not."""

    arrays: list[Any]
    skeleton: Skeleton = struct.field(pytree_node=False)

    @classmethod
    def of(cls, tree: Any) -> "Partitioned":
        leaves, structure = jax.tree.flatten(tree)
        others = tuple(None if is_array(leaf) else leaf for leaf in leaves)
        return cls([leaf for leaf in leaves if is_array(leaf)], Skeleton(structure, others))

    def whole(self) -> Any:
        """The tree that was partitioned."""
        arrays = iter(self.arrays)
        leaves = [next(arrays) if leaf is None else leaf for leaf in self.skeleton.leaves]
        return jax.tree.unflatten(self.skeleton.structure, leaves)
