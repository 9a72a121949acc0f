"""How any pytree cache follows a search.

A node with `fork(num_beams, steps)` and `follow(parents)` does it itself. Other leaves lead with the batch, and are
tiled and gathered; scalars pass through. Rows that never change parent are never followed, and a node may have a
`split(count, steps)` for them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int


def _forks(node: Any) -> bool:
    return hasattr(type(node), "fork") and hasattr(type(node), "follow")


def _require_rows(path: Any, leaf: Any, rows: int) -> None:
    if jnp.shape(leaf)[0] != rows:
        raise ValueError(
            f"the state at {jax.tree_util.keystr(path) or 'the root'} has shape {list(jnp.shape(leaf))}, but must lead "
            f"with its {rows} rows; close over it, or hold it in a node with `fork` and `follow` methods"
        )


def fork(cache: Any, batch: int, num_beams: int, steps: int, apart: bool = False) -> Any:
    """Gives each input `num_beams` rows, for `steps` steps at most. Rows that stay `apart` never change parent."""

    def one(path: Any, node: Any) -> Any:
        if _forks(node):
            return (node.split if apart and hasattr(node, "split") else node.fork)(num_beams, steps)
        if jnp.ndim(node) == 0:
            return node
        _require_rows(path, node, batch)
        return jnp.repeat(node, num_beams, axis=0)

    return jax.tree.map_with_path(one, cache, is_leaf=_forks)


def follow(cache: Any, parents: Int[Array, "batch beams"]) -> Any:
    """Makes each beam continue from its parent's state."""
    batch, num_beams = parents.shape
    rows = (parents + num_beams * jnp.arange(batch)[:, None]).reshape(-1)

    def one(path: Any, node: Any) -> Any:
        if _forks(node):
            return node.follow(parents)
        if jnp.ndim(node) == 0:
            return node
        _require_rows(path, node, batch * num_beams)
        return node if num_beams == 1 else node[rows]

    return jax.tree.map_with_path(one, cache, is_leaf=_forks)


def room(cache: Any, wanted: Int[Array, " batch"], held: Int[Array, " batch"]) -> Int[Array, " batch"]:
    """How many steps each row can take, by the nodes that have a `room(wanted, held)` method.

    `held` is how many tokens the search expects the cache to hold already.
    """
    for node in jax.tree.leaves(cache, is_leaf=lambda node: hasattr(type(node), "room")):
        if hasattr(type(node), "room"):
            wanted = node.room(wanted, held)
    return wanted
