"""Constraints inside jit: one table for all of a call's graphs, in which each beam holds a node."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int, UInt32

from ..processors.protocol import Scores
from .graphs import Graph

# A node with more edges than this has a row of bits, one for each token. No node of a phrase graph does.
_FEW = 32


def _padded(array: np.ndarray, mode: Any = "constant") -> np.ndarray:
    """To powers of two, so that constraints of like sizes share a program."""
    return np.pad(array, [(0, (1 << max(size - 1, 7).bit_length()) - size) for size in array.shape], mode)


def _bits(
    tokens: Int[Array, "rows count"], chosen: Bool[Array, "rows count"], words: int
) -> UInt32[Array, "rows words"]:
    """Each row's tokens must differ."""
    bits = jnp.where(chosen, jnp.uint32(1) << (tokens % 32).astype(jnp.uint32), 0)
    return (
        jnp.zeros((len(bits), words), jnp.uint32)
        .at[jnp.arange(len(bits))[:, None], tokens // 32]
        .add(bits, mode="drop")
    )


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
    def of(cls, graphs: Sequence[Graph]) -> tuple[Self, list[int]]:
        """With each graph's start node. The arrays are NumPy's."""
        *starts, size = np.cumsum([1, *(len(graph.needed) for graph in graphs)]).tolist()
        pairs = list(zip(graphs, starts, strict=True))
        edges = np.concatenate([graph.edges + np.int32([start, 0, start]) for graph, start in pairs])
        nodes, tokens, targets = edges[np.argsort(edges[:, 0].astype(np.int64) << 32 | edges[:, 1])].T
        first, mask_row = np.searchsorted(nodes, np.arange(size + 1)), np.zeros(size, np.int32)
        width = 32 * (tokens.max(initial=0) // 32 + 1)
        masks = {bytes(width // 8): 0}
        for node in np.flatnonzero(np.diff(first) > _FEW):
            allowed = np.bincount(tokens[first[node] : first[node + 1]], minlength=width)
            mask_row[node] = masks.setdefault(np.packbits(allowed, bitorder="little").tobytes(), len(masks))
        default = np.concatenate([[0], *(np.where(graph.default < 0, 0, graph.default + at) for graph, at in pairs)])
        needed = np.concatenate([[1], *(graph.needed for graph in graphs)])
        columns: Any = [_padded(column.astype(np.int32)) for column in (tokens, targets, default, needed, mask_row)]
        table: Any = np.frombuffer(b"".join(masks), "<u4").reshape(len(masks), -1)
        return cls(*[_padded(first.astype(np.int32), "edge"), *columns, _padded(table)]), starts  # pyright: ignore[reportArgumentType]

    def after(self, nodes: Int[Array, "*shape"], tokens: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = low + (high - low) // 2
            beyond = (low < high) & (self.tokens[middle] < tokens)
            return jnp.where(beyond, middle + 1, low), jnp.where(beyond, high, middle)

        end = self.first[nodes + 1]
        edge, _ = jax.lax.while_loop(lambda bounds: (bounds[0] < bounds[1]).any(), narrow, (self.first[nodes], end))
        return jnp.where((edge < end) & (self.tokens[edge] == tokens), self.targets[edge], self.default[nodes])

    def few_edges(self, nodes: Int[Array, "*shape"]) -> tuple[Int[Array, "*shape few"], Int[Array, "*shape few"]]:
        """Their tokens, padded with -1, and their targets. A node with a row of bits gives none."""
        edges = jax.vmap(functools.partial(jnp.add, self.first[nodes]), out_axes=-1)(jnp.arange(_FEW))
        real = (edges < self.first[nodes + 1][..., None]) & (self.mask_row[nodes] == 0)[..., None]
        return jnp.where(real, self.tokens[edges], -1), self.targets[edges]

    def allow(
        self, scores: Scores, nodes: Int[Array, " rows"], eos: Int[Array, "rows ids"], room: Int[Array, " rows"]
    ) -> Scores:
        """Bans what leaves the graph, and what leaves phrases unable to fit into the `room` after this token."""
        (rows, vocab_size), default = scores.shape, self.default[nodes]
        words, (tokens, targets) = -(-vocab_size // 32), self.few_edges(nodes)
        fits = (default == 0)[:, None] | (self.needed[targets] <= room[:, None])
        listed = self.masks[self.mask_row[nodes], :words]
        listed = jnp.pad(listed, ((0, 0), (0, words - listed.shape[1]))) | _bits(tokens, (tokens >= 0) & fits, words)
        free, ends = (default > 0) & (self.needed[default] <= jnp.maximum(room, 0)), _bits(eos, eos >= 0, words)
        bits = jnp.where(free[:, None], ~ends, listed) | jnp.where((self.needed[nodes] == 0)[:, None], ends, 0)
        allowed = (bits[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)[None, None]) & 1
        return jnp.where(allowed.reshape(rows, -1)[:, :vocab_size] == 1, scores, -jnp.inf)
