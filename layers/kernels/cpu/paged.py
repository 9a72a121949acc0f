"""A search step's attention, reading only the pages of keys that each row has filled.

The rows of a batch are at different steps and have sources of different lengths, so the longest row says little about
the others. There is no gradient.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ...attention.dense import Keys, Partial, Pattern, Queries, attend_densely

# Measured on the CPU: smaller pages skip more, and cost more for each key that they hold.
_PAGES_AT_ONCE = 16
_MANY_ROWS = 8


def _page_size(keys: Keys) -> int:
    return min(keys.length, 32 if len(keys.values) >= _MANY_ROWS else 64)


def _filled_pages(keys: Keys) -> Bool[Array, "batch pages"]:
    size = _page_size(keys)
    real = jnp.pad(keys.tokens.real, ((0, 0), (0, -keys.length % size)))
    return real.reshape(len(real), -1, size).any(axis=2)


def _read_pages(array: Array, axis: int, rows: Int[Array, " count"], starts: Int[Array, " count"], size: int) -> Array:
    """From each of `rows`, the `size` cells on `axis` from its start on.

    Cells stay on their axis: XLA would fuse a transposition into the softmax, which then runs as scalars.
    """
    shape = [1, *array.shape[1:]]
    shape[axis] = size

    def read_page(row: Int[Array, ""], start: Int[Array, ""]) -> Array:
        corner = [jnp.zeros_like(row)] * array.ndim
        corner[0] = row
        corner[axis] = start
        return jax.lax.dynamic_slice(array, corner, shape, allow_negative_indices=False)[0]

    return jax.vmap(read_page)(rows, starts)


def _attend_pages(
    queries: Queries, keys: Keys, pattern: Pattern, rows: Int[Array, " count"], pages: Int[Array, " count"]
) -> Partial:
    """Attention over each page as a row of its own. A page past the end shows nothing."""
    size = _page_size(keys)
    # The last page moves back to fit, and hides what the one before it covers.
    starts = jnp.minimum(pages * size, keys.length - size)
    cells = starts[:, None] + jnp.arange(size)[None]

    def read(array: Array, axis: int) -> Array:
        return _read_pages(array, axis, rows, starts, size)

    tokens = jax.tree.map(lambda array: read(array, 1), keys.tokens)
    page_queries = jax.tree.map(lambda array: array[rows], queries)
    page_keys = keys.replace(
        keys=read(keys.keys, 3 if keys.transposed else 2),
        values=read(keys.values, 2),
        tokens=tokens.replace(segment=jnp.where(cells >= pages[:, None] * size, tokens.segment, 0)),
        lineage=None if keys.lineage is None else read(keys.lineage, 2),
    )
    page_bias = None if pattern.bias is None else pattern.bias.gather(rows, cells)
    return attend_densely(page_queries, page_keys, pattern.replace(bias=page_bias))


def _join_pages(
    logits: Float[Array, "batch pages kv_heads group target size"], cells: int
) -> Float[Array, "batch kv_heads group target cells"]:
    """The pages' logits in the order of their cells, without the part of the last page that was moved back to fit."""
    before_last = (logits.shape[1] - 1) * logits.shape[-1]
    in_last = cells - before_last
    flat = jax.lax.collapse(jnp.moveaxis(logits, 1, -2), -2)
    return jnp.concat([flat[..., :before_last], flat[..., -in_last:]], axis=-1)


def attend_paged(queries: Queries, keys: Keys, pattern: Pattern) -> Partial:
    """The result of `attend_densely`, from a loop over the filled pages of all the rows."""
    filled = _filled_pages(keys)
    batch, count = filled.shape
    at_once = min(batch, _PAGES_AT_ONCE)
    all_rows, all_pages = jnp.nonzero(filled, size=filled.size + at_once, fill_value=(batch - 1, count))

    def absorb(turn: Int[Array, ""], running: Partial) -> Partial:
        rows = jax.lax.dynamic_slice_in_dim(all_rows, turn * at_once, at_once)
        pages = jax.lax.dynamic_slice_in_dim(all_pages, turn * at_once, at_once)
        new = _attend_pages(queries, keys, pattern, rows, pages)
        # Spare turns are dropped, not added as zeros: 0 times a NaN key would not be 0.
        into = jnp.where(pages < count, rows, batch)
        shift = running.shift.at[into].max(new.shift, mode="drop")
        kept = jnp.exp(running.shift - shift)
        added = jnp.exp(new.shift - shift[rows])
        return Partial(
            shift=shift,
            total=(kept * running.total).at[into].add(added * new.total, mode="drop"),
            weighted=(kept * running.weighted).at[into].add(added * new.weighted, mode="drop"),
            logits=None if running.logits is None else running.logits.at[into, pages].set(new.logits, mode="drop"),
        )

    start = Partial.nothing(queries.vectors.shape)
    if pattern.observing:
        start = start.replace(logits=jnp.full((batch, count, *queries.vectors.shape[1:-1], _page_size(keys)), -jnp.inf))
    turns = -(-filled.sum() // at_once)
    whole = jax.lax.fori_loop(0, turns, absorb, start)
    if whole.logits is None:
        return whole
    return whole.replace(logits=_join_pages(whole.logits, keys.length))


def attend_in_search(queries: Queries, keys: Keys, pattern: Pattern) -> Partial:
    """A search step's attention: by pages where enough of them can be empty, and otherwise dense."""
    if keys.length <= 2 * _page_size(keys):
        return attend_densely(queries, keys, pattern)
    if keys.growing:
        return attend_paged(queries, keys, pattern)
    if len(keys.values) < _MANY_ROWS:
        return attend_densely(queries, keys, pattern)
    # A key costs about three times as much in a page, which has to be copied out.
    mostly_empty = _filled_pages(keys).mean() < 1 / 3
    return jax.lax.cond(mostly_empty, attend_paged, attend_densely, queries, keys, pattern)
