"""Attention a tile at a time, forward and backward, in memory linear in the lengths."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .biases import Bias
from .dense import Keys, Partial, Pattern, Queries, attend_densely
from .tiles import Grid, Index


class Attended(NamedTuple):
    """Attention's output, and the log of each softmax's denominator (LOWEST where a query sees nothing)."""

    output: Float[Array, "batch kv_heads group target head_dim"]
    log_total: Float[Array, "batch kv_heads group target 1"]


Forward = Callable[[Queries, Keys, Pattern], Attended]


class _Saved(NamedTuple):
    """What the forward pass keeps for the backward pass."""

    queries: Queries
    keys: Keys
    pattern: Pattern
    attended: Attended


class _Differentiable(NamedTuple):
    """The inputs that have gradients, or those gradients."""

    queries: Float[Array, "batch kv_heads group target head_dim"]
    keys: Float[Array, "batch kv_heads source head_dim"]
    values: Float[Array, "batch kv_heads source head_dim"]
    bias: Bias | None


def _forward(queries: Queries, keys: Keys, pattern: Pattern, tile_shape: tuple[int, int]) -> Attended:
    grid = Grid.over(queries, keys, pattern, tile_shape)
    *leading, _, head_dim = queries.vectors.shape

    def attend_row(row: Index, so_far: Attended) -> Attended:
        def visit(queries: Queries, keys: Keys, column: Index, partial: Partial) -> Partial:
            return partial.merge(attend_densely(queries, keys, grid.pattern_tile(pattern.bias, row, column)))

        partial = grid.walk(row, visit, Partial.nothing((*leading, grid.rows.size, head_dim)))
        log_total = jnp.where(grid.rows.fresh(row).reshape(1, 1, 1, -1, 1), partial.log_total(), 0)
        return Attended(
            output=grid.rows.add(so_far.output, partial.output(), row, 3),
            log_total=grid.rows.add(so_far.log_total, log_total, row, 3),
        )

    zeros = Partial.nothing(queries.vectors.shape)
    return grid.each_row(attend_row, Attended(output=zeros.weighted, log_total=zeros.total))


def _as_cotangents(saved: _Saved, gradients: _Differentiable) -> tuple[Queries, Keys, Pattern]:
    """The gradients in the structure of the inputs, with None for each leaf that has no gradient."""
    blank = jax.tree.map(lambda _: None, saved)
    return (
        blank.queries.replace(vectors=gradients.queries),
        blank.keys.replace(keys=gradients.keys, values=gradients.values),
        blank.pattern.replace(bias=gradients.bias),
    )


def _backward(
    tile_shape: tuple[int, int], _: Forward | None, saved: _Saved, cotangents: Attended
) -> tuple[Queries, Keys, Pattern]:
    grid = Grid.over(saved.queries, saved.keys, saved.pattern, tile_shape)
    # Shifted by the final log-total, each tile adds its share to an output whose weights sum to 1.
    d_total = cotangents.log_total - (cotangents.output * saved.attended.output).sum(axis=-1, keepdims=True)

    def pull_row(row: Index, sums: _Differentiable) -> _Differentiable:
        shift = grid.rows.read(saved.attended.log_total, row, 3)
        d_row_total = grid.rows.read(d_total, row, 3)
        d_row_weighted = grid.rows.read(cotangents.output, row, 3)

        def visit(queries: Queries, keys: Keys, column: Index, sums: _Differentiable) -> _Differentiable:
            def total_and_weighted(tile: _Differentiable) -> tuple[Array, Array]:
                tile_keys = keys.replace(keys=tile.keys, values=tile.values)
                tile_pattern = grid.pattern_tile(tile.bias, row, column)
                partial = attend_densely(queries.replace(vectors=tile.queries), tile_keys, tile_pattern, shift)
                return partial.total, partial.weighted

            tile = _Differentiable(queries.vectors, keys.keys, keys.values, saved.pattern.bias)
            _, pull_back = jax.vjp(total_and_weighted, tile)
            (found,) = pull_back((d_row_total, d_row_weighted))
            return _Differentiable(
                queries=grid.rows.add(sums.queries, found.queries, row, 3),
                keys=grid.columns.add(sums.keys, found.keys, column, 2),
                values=grid.columns.add(sums.values, found.values, column, 2),
                bias=jax.tree.map(jnp.add, sums.bias, found.bias),
            )

        return grid.walk(row, visit, sums)

    inputs = _Differentiable(saved.queries.vectors, saved.keys.keys, saved.keys.values, saved.pattern.bias)
    sums = grid.each_row(pull_row, jax.tree.map(lambda array: jnp.zeros(array.shape, jnp.float32), inputs))
    return _as_cotangents(saved, jax.tree.map(lambda total, array: total.astype(array.dtype), sums, inputs))


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _attend(
    queries: Queries, keys: Keys, pattern: Pattern, tile_shape: tuple[int, int], kernel: Forward | None
) -> Attended:
    return kernel(queries, keys, pattern) if kernel else _forward(queries, keys, pattern, tile_shape)


def _attend_and_save(queries: Queries, keys: Keys, pattern: Pattern, *options: Any) -> tuple[Attended, _Saved]:
    attended = _attend(queries, keys, pattern, *options)
    return attended, _Saved(queries, keys, pattern, attended)


_attend.defvjp(_attend_and_save, _backward)


def attend_blockwise(
    queries: Queries, keys: Keys, pattern: Pattern, tile_shape: tuple[int, int], kernel: Forward | None = None
) -> Partial:
    """The result of `attend_densely`, for keys without a lineage. A `kernel` replaces only the forward pass."""
    return Partial.of(*_attend(queries, keys, pattern, tile_shape, kernel))
