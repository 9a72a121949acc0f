"""Attention a tile at a time, forward and backward, in memory linear in the lengths."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ...configs.masks import Mask
from ..tokens import Tokens
from .dense import Keys, Partial, Pattern, Queries, attend_densely, seen

_Carry = TypeVar("_Carry")
Index = Int[Array, ""]
# The output, and the log of each softmax's denominator (LOWEST where a query sees nothing).
Result = tuple[Float[Array, "batch kv_heads group target head_dim"], Float[Array, "batch kv_heads group target 1"]]
Forward = Callable[[Queries, Keys, Pattern], Result]


@dataclasses.dataclass(frozen=True)
class _Axis:
    """Equal tiles over a length. The last moves back to fit, since padding the arrays would copy a whole cache."""

    length: int
    size: int

    @property
    def count(self) -> int:
        return -(-self.length // self.size)

    def start(self, tile: Index) -> Index:
        return jnp.minimum(tile * self.size, self.length - self.size)

    def read(self, array: Array, tile: Index, axis: int) -> Array:
        return jax.lax.dynamic_slice_in_dim(array, self.start(tile), self.size, axis, allow_negative_indices=False)

    def add(self, array: Array, update: Array, tile: Index, axis: int) -> Array:
        update = self.read(array, tile, axis) + update
        return jax.lax.dynamic_update_slice_in_dim(array, update, self.start(tile), axis, allow_negative_indices=False)

    def fresh(self, tile: Index) -> Bool[Array, " size"]:
        """False where the last tile overlaps the one before."""
        return self.start(tile) + jnp.arange(self.size) >= tile * self.size

    def tokens(self, tokens: Tokens, tile: Index) -> Tokens:
        part = jax.tree.map(lambda array: self.read(array, tile, 1), tokens)
        return part.replace(segment=jnp.where(self.fresh(tile)[None], part.segment, 0))


def _span(values: Array, tokens: Tokens) -> tuple[Array, Array]:
    """The lowest and highest value among the real tokens of each tile."""
    real = tokens.segment != 0
    return jnp.where(real, values, 2**30).min(axis=-1), jnp.where(real, values, -(2**30)).max(axis=-1)


def tiles_in_reach(queries: Tokens, keys: Tokens, mask: Mask) -> Bool[Array, "*tiles"]:
    """False where positions and segments alone hide a whole tile. The last axis runs over a tile's tokens."""
    (first_query, last_query), (first_key, last_key) = _span(queries.position, queries), _span(keys.position, keys)
    (lowest, highest), (lowest_key, highest_key) = _span(queries.segment, queries), _span(keys.segment, keys)
    reach = (lowest_key <= highest) & (highest_key >= lowest)
    if mask.lookback is not None:
        reach &= last_key >= first_query - mask.lookback
    if mask.lookahead is not None:
        reach &= first_key <= last_query + mask.lookahead
    return reach


@dataclasses.dataclass(frozen=True)
class _Grid:
    queries: Queries
    keys: Keys
    pattern: Pattern
    rows: _Axis
    columns: _Axis

    @classmethod
    def over(cls, queries: Queries, keys: Keys, pattern: Pattern, tile_shape: tuple[int, int]) -> "_Grid":
        target, source = queries.vectors.shape[3], keys.keys.shape[2]
        rows, columns = _Axis(target, min(target, tile_shape[0])), _Axis(source, min(source, tile_shape[1]))
        return cls(queries, keys, pattern, rows, columns)

    def query_tile(self, row: Index) -> Queries:
        return Queries(self.rows.read(self.queries.vectors, row, 3), self.rows.tokens(self.queries.tokens, row))

    def key_tile(self, column: Index) -> Keys:
        keys, read = self.keys, self.columns.read
        tokens = self.columns.tokens(keys.tokens, column)
        return Keys(read(keys.keys, column, 2), read(keys.values, column, 2), tokens)

    def pattern_tile(self, bias: Any, row: Index, column: Index) -> Pattern:
        if bias is not None:
            bias = bias.tile(2, self.rows.start(row), self.rows.size)
            bias = bias.tile(3, self.columns.start(column), self.columns.size)
        key = self.pattern.dropout_key
        key = None if key is None else jax.random.fold_in(key, row * self.columns.count + column)
        return self.pattern.replace(bias=bias, dropout_key=key)

    def walk(self, row: Index, visit: Callable[[Queries, Keys, Index, _Carry], _Carry], carry: _Carry) -> _Carry:
        """Visits the key tiles that one tile of queries sees anything of."""
        queries, mask, count = self.query_tile(row), self.pattern.mask, self.columns.count
        spare = ((0, 0), (0, count * self.columns.size - self.columns.length))
        tiled = jax.tree.map(lambda array: jnp.pad(array, spare).reshape(len(array), count, -1), self.keys.tokens)
        needed = tiles_in_reach(jax.tree.map(lambda array: array[:, None], queries.tokens), tiled, mask).any(axis=0)

        def following(column: Index | int) -> Index:
            return jnp.where(needed & (jnp.arange(count) > column), jnp.arange(count), count).min()

        def step(state: tuple[Index, _Carry]) -> tuple[Index, _Carry]:
            column, carry = state

            def work(carry: _Carry) -> _Carry:
                return visit(queries, self.key_tile(column), column, carry)

            if self.rows.count == 1:
                return following(column), work(carry)
            # Bounds cannot see the gaps in a chunked, prefix or user's mask; the predicate itself can.
            shown = seen(queries, self.key_tile(column), mask).any()
            return following(column), jax.lax.cond(shown, work, lambda carry: carry, carry)

        return jax.lax.while_loop(lambda state: state[0] < count, step, (following(-1), carry))[1]

    def each_row(self, body: Callable[[Index, _Carry], _Carry], carry: _Carry) -> _Carry:
        if self.rows.count == 1:
            return body(jnp.int32(0), carry)
        return jax.lax.fori_loop(0, self.rows.count, body, carry)


def _forward(queries: Queries, keys: Keys, pattern: Pattern, tile_shape: tuple[int, int]) -> Result:
    grid = _Grid.over(queries, keys, pattern, tile_shape)
    *leading, _, head_dim = queries.vectors.shape

    def attend_row(row: Index, result: Result) -> Result:
        def visit(queries: Queries, keys: Keys, column: Index, partial: Partial) -> Partial:
            return partial.merge(attend_densely(queries, keys, grid.pattern_tile(pattern.bias, row, column)))

        partial = grid.walk(row, visit, Partial.nothing((*leading, grid.rows.size, head_dim)))
        log_total = jnp.where(grid.rows.fresh(row).reshape(1, 1, 1, -1, 1), partial.log_total(), 0)
        return grid.rows.add(result[0], partial.output(), row, 3), grid.rows.add(result[1], log_total, row, 3)

    zeros = Partial.nothing(queries.vectors.shape)
    return grid.each_row(attend_row, (zeros.weighted, zeros.total))


def _backward(tile_shape: tuple[int, int], _: Forward | None, saved: Any, cotangents: Result) -> tuple[Any, ...]:
    queries, keys, pattern, (output, log_total) = saved
    grid = _Grid.over(queries, keys, pattern, tile_shape)
    # Shifted by the final log-total, each tile adds its share to an output whose weights sum to 1.
    d_total = cotangents[1] - (cotangents[0] * output).sum(axis=-1, keepdims=True)

    def pull_row(row: Index, sums: Any) -> Any:
        shift, *pulled = (grid.rows.read(array, row, 3) for array in (log_total, d_total, cotangents[0]))

        def visit(queries: Queries, keys: Keys, column: Index, sums: Any) -> Any:
            def tile(vectors: Array, key_vectors: Array, values: Array, bias: Any) -> list[Array]:
                tile_keys = keys.replace(keys=key_vectors, values=values)
                tile_pattern = grid.pattern_tile(bias, row, column)
                partial = attend_densely(queries.replace(vectors=vectors), tile_keys, tile_pattern, shift)
                return [partial.total, partial.weighted]

            found = jax.vjp(tile, queries.vectors, keys.keys, keys.values, pattern.bias)[1](pulled)
            return (
                grid.rows.add(sums[0], found[0], row, 3),
                grid.columns.add(sums[1], found[1], column, 2),
                grid.columns.add(sums[2], found[2], column, 2),
                jax.tree.map(jnp.add, sums[3], found[3]),
            )

        return grid.walk(row, visit, sums)

    inputs = (queries.vectors, keys.keys, keys.values, pattern.bias)
    sums = grid.each_row(pull_row, jax.tree.map(lambda array: jnp.zeros(array.shape, jnp.float32), inputs))
    d_queries, d_keys, d_values, d_bias = jax.tree.map(lambda sum_, array: sum_.astype(array.dtype), sums, inputs)
    queries, keys, pattern = jax.tree.map(lambda _: None, (queries, keys, pattern))
    return queries.replace(vectors=d_queries), keys.replace(keys=d_keys, values=d_values), pattern.replace(bias=d_bias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _attend(
    queries: Queries, keys: Keys, pattern: Pattern, tile_shape: tuple[int, int], kernel: Forward | None
) -> Result:
    return kernel(queries, keys, pattern) if kernel else _forward(queries, keys, pattern, tile_shape)


def _attend_and_save(queries: Queries, keys: Keys, pattern: Pattern, *options: Any) -> tuple[Result, Any]:
    result = _attend(queries, keys, pattern, *options)
    return result, (queries, keys, pattern, result)


_attend.defvjp(_attend_and_save, _backward)


def attend_blockwise(
    queries: Queries, keys: Keys, pattern: Pattern, tile_shape: tuple[int, int], kernel: Forward | None = None
) -> Partial:
    """Equals `attend_densely` for keys without a lineage. A `kernel` replaces only the forward pass."""
    output, log_total = _attend(queries, keys, pattern, tile_shape, kernel)
    return Partial(log_total, jnp.ones_like(log_total), output)
