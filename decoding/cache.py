"""How any pytree cache follows a search.

Leaves lead with the batch, and are tiled and gathered; scalars pass through. A `CacheNode` does it itself.
"""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int


class CacheNode(Protocol):
    """What search may ask of a node in a cache. `fork` and `follow` come together, and each other one is optional."""

    def fork(self, num_beams: int, steps: int) -> "CacheNode":
        """Itself, ready for `num_beams` rows an input and at most `steps` steps."""
        ...

    def follow(self, parents: Int[Array, "batch beams"]) -> "CacheNode":
        """Itself, with each beam continuing from its parent."""
        ...

    def split(self, count: int, steps: int) -> "CacheNode":
        """In place of `fork`, for rows that never change parent and so are never followed."""
        ...

    def grow(self, steps: int, more_steps: int) -> "CacheNode":
        """Itself, forked or split for `more_steps` in place of `steps`. Asked only if the model's spec `grows`."""
        ...

    def room(self, wanted: Int[Array, " batch"], held: Int[Array, " batch"]) -> Int[Array, " batch"]:
        """How many of the wanted steps each row can take, if it holds `held` tokens as the search expects."""
        ...

    def rewind(self, count: Int[Array, " rows"]) -> "CacheNode":
        """Asked of the whole cache: itself without each row's last `count` tokens."""
        ...

    @property
    def looks_ahead(self) -> bool:
        """Asked of the whole cache: whether tokens that are fed together can see later ones."""
        ...


def forks(node: Any) -> bool:
    """Whether a node follows beams by its own methods."""
    return hasattr(type(node), "fork") and hasattr(type(node), "follow")


def _has_room(node: Any) -> bool:
    return callable(getattr(type(node), "room", None))


def _map(cache: Any, rows: int, of_node: Callable[[Any], Any], of_leaf: Callable[[Any], Any]) -> Any:
    def one(path: Any, node: Any) -> Any:
        if forks(node):
            return of_node(node)
        if jnp.ndim(node) == 0:
            return node
        if jnp.shape(node)[0] != rows:
            raise ValueError(
                f"the state at {jax.tree_util.keystr(path) or 'the root'} has shape {list(jnp.shape(node))}, but must "
                f"lead with its {rows} rows; close over it, hold it in a node with `fork` and `follow` methods, or "
                "use decodax.StepModel"
            )
        return of_leaf(node)

    return jax.tree.map_with_path(one, cache, is_leaf=forks)


def fork(cache: Any, batch: int, num_beams: int, steps: int, apart: bool = False) -> Any:
    """Gives each input `num_beams` rows, for `steps` steps at most. Rows that stay `apart` never change parent."""

    def of_node(node: Any) -> Any:
        return node.split(num_beams, steps) if apart and hasattr(node, "split") else node.fork(num_beams, steps)

    return _map(cache, batch, of_node, lambda leaf: jnp.repeat(leaf, num_beams, axis=0))


def follow(cache: Any, parents: Int[Array, "batch beams"]) -> Any:
    """Makes each beam continue from its parent's state."""
    batch, num_beams = parents.shape
    rows = (parents + num_beams * jnp.arange(batch)[:, None]).reshape(-1)
    return _map(cache, len(rows), lambda node: node.follow(parents), lambda leaf: leaf[rows] if num_beams > 1 else leaf)


def grow(cache: Any, steps: int, more_steps: int) -> Any:
    """The cache of a search that has room for `steps`, with room for `more_steps`."""

    def grows(node: Any) -> bool:
        return hasattr(type(node), "grow")

    return jax.tree.map(lambda node: node.grow(steps, more_steps) if grows(node) else node, cache, is_leaf=grows)


def room(cache: Any, wanted: Int[ArrayLike, " batch"], held: Int[ArrayLike, " batch"]) -> Any:
    """How many of the wanted steps each row can take, by all the nodes that have a limit."""
    for node in jax.tree.leaves(cache, is_leaf=_has_room):
        if _has_room(node):
            wanted = node.room(wanted, held)
    return wanted


def rewind(cache: Any, count: Int[Array, " rows"]) -> Any:
    """The cache without each row's last `count` tokens."""
    if not hasattr(cache, "rewind"):
        raise ValueError("prompt lookup needs a cache that can take tokens back, with `rewind`; this model's cannot")
    return cache.rewind(count)


def looks_ahead(cache: Any) -> bool:
    """Whether tokens must be fed one at a time, so as not to see each other's futures."""
    return getattr(cache, "looks_ahead", False)


def shared_index(cache: Any) -> str | None:
    """The path of a scalar `cache_index`, by which Flax's attention writes all its rows at one position."""
    for path, node in jax.tree.leaves_with_path(cache, is_leaf=forks):
        if not forks(node) and jnp.ndim(node) == 0 and "cache_index" in jax.tree_util.keystr(path):
            return jax.tree_util.keystr(path)
    return None
