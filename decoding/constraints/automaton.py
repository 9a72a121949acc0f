"""Choices and phrases inside jit: one table for all of a call's graphs, in which each beam holds a node."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int, UInt32

from ..control import repeat_while
from .graphs import Graph

# A node with more edges than this has a row of bits, one for each token. No node of a phrase graph does.
_FEW = 32


def _padded(array: np.ndarray, mode: Any = "constant") -> np.ndarray:
    """To powers of two, so that constraints of like sizes share a program."""
    return np.pad(array, [(0, (1 << max(size - 1, 7).bit_length()) - size) for size in array.shape], mode)


def bits_of(
    tokens: Int[Array, "rows count"], chosen: Bool[Array, "rows count"], words: int
) -> UInt32[Array, "rows words"]:
    """A bit for each of a row's chosen tokens, which must differ."""
    bits = jnp.where(chosen, jnp.uint32(1) << (tokens % 32).astype(jnp.uint32), 0)
    return (
        jnp.zeros((len(bits), words), jnp.uint32)
        .at[jnp.arange(len(bits))[:, None], tokens // 32]
        .add(bits, mode="drop")
    )


def with_words(bits: UInt32[Array, "rows given"], words: int) -> UInt32[Array, "rows words"]:
    """The bits, cut or padded with bans to the size of the model's vocabulary."""
    bits = bits[:, :words]
    return jnp.pad(bits, ((0, 0), (0, words - bits.shape[1])))


def _masks(
    first: np.ndarray, tokens: np.ndarray
) -> tuple[Int[np.ndarray, " nodes"], UInt32[np.ndarray, "masks words"]]:
    """Each node's row of bits, and the distinct rows. Row 0 is empty, and serves the nodes with few edges."""
    width = 32 * (tokens.max(initial=0) // 32 + 1)
    rows = {bytes(width // 8): 0}
    row_of = np.zeros(len(first) - 1, np.int32)
    for node in np.flatnonzero(np.diff(first) > _FEW):
        allowed = np.bincount(tokens[first[node] : first[node + 1]], minlength=width)
        row_of[node] = rows.setdefault(np.packbits(allowed, bitorder="little").tobytes(), len(rows))
    return row_of, np.frombuffer(b"".join(rows), "<u4").reshape(len(rows), -1)


class Automaton(struct.PyTreeNode):
    """The fields are `Graph`'s. Node 0 is dead, and a node's edges run from `first[node]`, sorted by token."""

    first: Int[Array, " nodes"]
    tokens: Int[Array, " edges"]
    targets: Int[Array, " edges"]
    default: Int[Array, " nodes"]
    needed: Int[Array, " nodes"]
    mask_row: Int[Array, " nodes"]
    masks: UInt32[Array, "masks words"]

    @classmethod
    def of(cls, graphs: Sequence[Graph]) -> tuple["Automaton", list[int]]:
        """The table of all the graphs, in NumPy's arrays, and each graph's start node."""
        *starts, size = np.cumsum([1, *(len(graph.needed) for graph in graphs)]).tolist()
        pairs = list(zip(graphs, starts, strict=True))
        edges = np.concatenate([graph.edges + np.array([start, 0, start], np.int32) for graph, start in pairs])
        nodes, tokens, targets = edges[np.argsort(edges[:, 0].astype(np.int64) << 32 | edges[:, 1])].T
        first = np.searchsorted(nodes, np.arange(size + 1))
        mask_row, masks = _masks(first, tokens)
        defaults = [np.where(graph.default < 0, 0, graph.default + start) for graph, start in pairs]
        columns = {
            "tokens": tokens,
            "targets": targets,
            "default": np.concatenate([[0], *defaults]),
            "needed": np.concatenate([[1], *(graph.needed for graph in graphs)]),
            "mask_row": mask_row,
        }
        arrays: dict[str, Any] = {name: _padded(column.astype(np.int32)) for name, column in columns.items()}
        arrays |= {"first": _padded(first.astype(np.int32), "edge"), "masks": _padded(masks)}
        return cls(**arrays), starts

    def after(self, nodes: Int[Array, "*shape"], tokens: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """The node to which each token leads."""

        def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = low + (high - low) // 2
            beyond = (low < high) & (self.tokens[middle] < tokens)
            return jnp.where(beyond, middle + 1, low), jnp.where(beyond, high, middle)

        end = self.first[nodes + 1]
        turns = len(self.tokens).bit_length()
        edge, _ = repeat_while(
            lambda bounds: (bounds[0] < bounds[1]).any(), narrow, (self.first[nodes], end), at_most=turns
        )
        return jnp.where((edge < end) & (self.tokens[edge] == tokens), self.targets[edge], self.default[nodes])

    def few_edges(self, nodes: Int[Array, "*shape"]) -> tuple[Int[Array, "*shape few"], Int[Array, "*shape few"]]:
        """The tokens of each node's edges, padded with -1, and their targets. A node with a row of bits gives none."""
        edges = jax.vmap(functools.partial(jnp.add, self.first[nodes]), out_axes=-1)(jnp.arange(_FEW))
        real = (edges < self.first[nodes + 1][..., None]) & (self.mask_row[nodes] == 0)[..., None]
        return jnp.where(real, self.tokens[edges], -1), self.targets[edges]

    def allowed(
        self, nodes: Int[Array, " rows"], ends: UInt32[Array, "rows words"], room: Int[Array, " rows"]
    ) -> UInt32[Array, "rows words"]:
        """A bit for each token that stays in the graph, and lets phrases fit into the `room` after it.

        `ends` has the bits of each row's EOS ids.
        """
        words = ends.shape[1]
        default = self.default[nodes]
        tokens, targets = self.few_edges(nodes)
        fits = (default == 0)[:, None] | (self.needed[targets] <= room[:, None])
        listed = with_words(self.masks[self.mask_row[nodes]], words) | bits_of(tokens, (tokens >= 0) & fits, words)
        free = (default > 0) & (self.needed[default] <= jnp.maximum(room, 0))
        return jnp.where(free[:, None], ~ends, listed) | jnp.where((self.needed[nodes] == 0)[:, None], ends, 0)
