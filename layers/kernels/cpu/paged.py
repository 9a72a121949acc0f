"""A search step's attention, reading only the pages of keys that each row has filled.

The rows of a batch are at different steps and have sources of different lengths, so the longest row says little about
the others. There is no gradient.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ...attention.dense import Keys, Partial, Pattern, Queries, attend_densely

# Measured on the CPU: smaller pages skip more, and cost more for each key that they hold.
_PAGES_AT_ONCE = 16


def page_size(keys: Keys) -> int:
    batch, _, source, _ = keys.values.shape
    return min(source, 32 if batch >= 8 else 64)


def filled_pages(keys: Keys) -> Bool[Array, "batch pages"]:
    real, size = keys.tokens.segment != 0, page_size(keys)
    return jnp.pad(real, ((0, 0), (0, -real.shape[1] % size))).reshape(len(real), -1, size).any(axis=2)


def _attend_pages(
    queries: Queries, keys: Keys, pattern: Pattern, rows: Int[Array, " count"], pages: Int[Array, " count"]
) -> Partial:
    """Each page as a row of its own. A page past the end shows nothing."""
    source, size = keys.values.shape[2], page_size(keys)
    # The last page moves back to fit, and hides what the one before it covers.
    starts = jnp.minimum(pages * size, source - size)
    slots = starts[:, None] + jnp.arange(size)[None]

    def read(array: Array, axis: int) -> Array:
        """Slots stay on their axis: XLA would fuse a transposition into the softmax, which then runs as scalars."""

        def one(row: Array, start: Array) -> Array:
            corner, shape = [row, *[jnp.zeros_like(row)] * (array.ndim - 1)], [1, *array.shape[1:]]
            corner[axis], shape[axis] = start, size
            return jax.lax.dynamic_slice(array, corner, shape, allow_negative_indices=False)[0]

        return jax.vmap(one)(rows, starts)

    tokens = jax.tree.map(lambda array: read(array, 1), keys.tokens)
    return attend_densely(
        jax.tree.map(lambda array: array[rows], queries),
        keys.replace(
            keys=read(keys.keys, 2 + keys.transposed),
            values=read(keys.values, 2),
            tokens=tokens.replace(segment=jnp.where(slots >= pages[:, None] * size, tokens.segment, 0)),
            lineage=None if keys.lineage is None else read(keys.lineage, 2),
        ),
        pattern.replace(bias=None if pattern.bias is None else pattern.bias.gather(rows, slots)),
    )


def attend_paged(queries: Queries, keys: Keys, pattern: Pattern) -> Partial:
    """Equals `attend_densely`."""
    filled = filled_pages(keys)
    (batch, count), at_once = filled.shape, min(len(filled), _PAGES_AT_ONCE)
    all_rows, all_pages = jnp.nonzero(filled, size=filled.size + at_once, fill_value=(batch - 1, count))

    def absorb(turn: Int[Array, ""], running: Partial) -> Partial:
        rows, pages = (jax.lax.dynamic_slice_in_dim(array, turn * at_once, at_once) for array in (all_rows, all_pages))
        new = _attend_pages(queries, keys, pattern, rows, pages)
        # Spare turns are dropped, not added as zeros: 0 times a NaN key would not be 0.
        into = jnp.where(pages < count, rows, batch)
        shift = running.shift.at[into].max(new.shift, mode="drop")
        kept, added = jnp.exp(running.shift - shift), jnp.exp(new.shift - shift[rows])
        return Partial(
            shift,
            (kept * running.total).at[into].add(added * new.total, mode="drop"),
            (kept * running.weighted).at[into].add(added * new.weighted, mode="drop"),
            None if running.logits is None else running.logits.at[into, pages].set(new.logits, mode="drop"),
        )

    start, size = Partial.nothing(queries.vectors.shape), page_size(keys)
    if pattern.keep_logits:
        start = start.replace(logits=jnp.full((batch, count, *queries.vectors.shape[1:-1], size), -jnp.inf))
    whole = jax.lax.fori_loop(0, -(-filled.sum() // at_once), absorb, start)
    if whole.logits is None:
        return whole
    flat, last = jax.lax.collapse(jnp.moveaxis(whole.logits, 1, -2), -2), (count - 1) * size
    # The last page was moved back to fit.
    return whole.replace(logits=jnp.concat([flat[..., :last], flat[..., last - keys.values.shape[2] :]], axis=-1))
