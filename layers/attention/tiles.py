"""Cuts queries and keys into tiles, and walks over the tiles that a mask does not hide."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ...configs.masks import Mask
from ..checks import AnyArray
from ..kernels import platform
from ..tokens import Tokens
from .biases import Bias
from .dense import Keys, Pattern, Queries, seen

Index = Int[Array, ""]


@dataclasses.dataclass(frozen=True)
class Axis:
    """Equal tiles over a length. The last moves back to fit, since padding the arrays would copy a whole cache."""

    length: int
    size: int

    @property
    def count(self) -> int:
        return -(-self.length // self.size)

    def start(self, tile: Index) -> Index:
        return jnp.minimum(tile * self.size, self.length - self.size)

    def read(self, array: AnyArray, tile: Index, axis: int) -> Array:
        return jax.lax.dynamic_slice_in_dim(array, self.start(tile), self.size, axis, allow_negative_indices=False)

    def add(self, array: Array, update: Array, tile: Index, axis: int) -> Array:
        """The array with `update` added to one tile of it."""
        update = self.read(array, tile, axis) + update
        return jax.lax.dynamic_update_slice_in_dim(array, update, self.start(tile), axis, allow_negative_indices=False)

    def fresh(self, tile: Index) -> Bool[Array, " size"]:
        """Which of a tile's tokens are its own: False where the last tile overlaps the one before."""
        return self.start(tile) + jnp.arange(self.size) >= tile * self.size

    def tokens(self, tokens: Tokens, tile: Index) -> Tokens:
        """One tile's tokens, with those that it shares with the tile before as padding."""
        part = jax.tree.map(lambda array: self.read(array, tile, 1), tokens)
        return part.replace(segment=jnp.where(self.fresh(tile)[None], part.segment, 0))


class _Span(NamedTuple):
    lowest: Int[Array, "*tiles"]
    highest: Int[Array, "*tiles"]


def _span(values: Int[Array, "*tiles size"], tokens: Tokens) -> _Span:
    """The lowest and highest value among the real tokens of each tile."""
    real = tokens.real
    return _Span(
        lowest=jnp.where(real, values, 2**30).min(axis=-1),
        highest=jnp.where(real, values, -(2**30)).max(axis=-1),
    )


def tiles_in_reach(queries: Tokens, keys: Tokens, mask: Mask) -> Bool[Array, "*tiles"]:
    """False where positions and segments alone hide a whole tile. The last axis runs over a tile's tokens."""
    query_positions = _span(queries.position, queries)
    key_positions = _span(keys.position, keys)
    query_segments = _span(queries.segment, queries)
    key_segments = _span(keys.segment, keys)
    reach = (key_segments.lowest <= query_segments.highest) & (key_segments.highest >= query_segments.lowest)
    if mask.lookback is not None:
        reach &= key_positions.highest >= query_positions.lowest - mask.lookback
    if mask.lookahead is not None:
        reach &= key_positions.lowest <= query_positions.highest + mask.lookahead
    return reach


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grid:
    """The logits as tiles: a row is a tile of queries, and a column a tile of keys."""

    queries: Queries
    keys: Keys
    pattern: Pattern
    rows: Axis
    columns: Axis

    @classmethod
    def over(cls, queries: Queries, keys: Keys, pattern: Pattern, tile_shape: tuple[int, int]) -> "Grid":
        most_queries, most_keys = tile_shape
        rows = Axis(queries.length, min(queries.length, most_queries))
        columns = Axis(keys.length, min(keys.length, most_keys))
        return cls(queries=queries, keys=keys, pattern=pattern, rows=rows, columns=columns)

    def query_tile(self, row: Index) -> Queries:
        return Queries(self.rows.read(self.queries.vectors, row, 3), self.rows.tokens(self.queries.tokens, row))

    def key_tile(self, column: Index) -> Keys:
        return Keys(
            tokens=self.columns.tokens(self.keys.tokens, column),
            keys=self.columns.read(self.keys.keys, column, 2),
            values=self.columns.read(self.keys.values, column, 2),
        )

    def pattern_tile(self, bias: Bias | None, row: Index, column: Index) -> Pattern:
        """The pattern with one tile of `bias`, and that tile's own dropout key."""
        if bias is not None:
            bias = bias.tile(2, self.rows.start(row), self.rows.size)
            bias = bias.tile(3, self.columns.start(column), self.columns.size)
        key = self.pattern.dropout_key
        if key is not None:
            key = jax.random.fold_in(key, row * self.columns.count + column)
        return self.pattern.replace(bias=bias, dropout_key=key)

    def each_row[Carry](self, body: Callable[[Index, Carry], Carry], carry: Carry) -> Carry:
        """Runs `body(row, carry)` for each tile of queries."""
        if self.rows.count == 1:
            return body(jnp.int32(0), carry)
        return jax.lax.fori_loop(0, self.rows.count, body, carry)

    def walk[Carry](self, row: Index, visit: Callable[[Queries, Keys, Index, Carry], Carry], carry: Carry) -> Carry:
        """Runs `visit(queries, keys, column, carry)` on the key tiles that one tile of queries sees anything of."""
        queries = self.query_tile(row)
        count = self.columns.count
        if self.rows.count == 1 and platform.current().far_from_host:
            # As in a chunk of a prefill. Hidden tiles cost less than waiting for the host to skip them.
            return jax.lax.fori_loop(0, count, lambda at, carry: visit(queries, self.key_tile(at), at, carry), carry)
        needed = self._columns_in_reach(queries)

        def following(column: Index | int) -> Index:
            return jnp.where(needed & (jnp.arange(count) > column), jnp.arange(count), count).min()

        def unfinished(state: tuple[Index, Carry]) -> Bool[Array, ""]:
            column, _ = state
            return column < count

        def step(state: tuple[Index, Carry]) -> tuple[Index, Carry]:
            column, carry = state

            def work(carry: Carry) -> Carry:
                return visit(queries, self.key_tile(column), column, carry)

            if self.rows.count == 1:
                return following(column), work(carry)
            # Bounds cannot see the gaps in a chunked, prefix or user's mask; the predicate itself can.
            shown = seen(queries, self.key_tile(column), self.pattern.mask).any()
            return following(column), jax.lax.cond(shown, work, lambda carry: carry, carry)

        _, carry = jax.lax.while_loop(unfinished, step, (following(-1), carry))
        return carry

    def _columns_in_reach(self, queries: Queries) -> Bool[Array, " columns"]:
        count = self.columns.count
        spare = ((0, 0), (0, count * self.columns.size - self.columns.length))
        key_tiles = jax.tree.map(lambda array: jnp.pad(array, spare).reshape(len(array), count, -1), self.keys.tokens)
        query_tile = jax.tree.map(lambda array: array[:, None], queries.tokens)
        return tiles_in_reach(query_tile, key_tiles, self.pattern.mask).any(axis=0)
