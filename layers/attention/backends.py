"""Chooses how to attend over each set of keys, and joins the sets under one softmax."""

import functools
import math
from collections.abc import Sequence

import jax

from ...configs.layers import Backend
from ..kernels.cpu.paged import attend_paged, filled_pages, page_size
from ..tokens import regroup
from .blockwise import attend_blockwise
from .dense import Keys, Partial, Pattern, Queries, attend_densely
from .indexed import attend_by_index

# Measured on the CPU by benchmarks/attention.py.
TILE_SHAPE = (256, 256)
DENSE_LOGITS = 512 * 512


def _attend_in_search(queries: Queries, keys: Keys, pattern: Pattern) -> Partial:
    batch, _, source, _ = keys.values.shape
    # On an accelerator, each turn of a loop whose length depends on data would wait for the host.
    if jax.default_backend() != "cpu" or source <= 2 * page_size(keys) or (not keys.growing and batch < 8):
        return attend_densely(queries, keys, pattern)
    if keys.growing:
        return attend_paged(queries, keys, pattern)
    # A key costs about three times as much in a page, which has to be copied out.
    return jax.lax.cond(filled_pages(keys).mean() < 1 / 3, attend_paged, attend_densely, queries, keys, pattern)


def _attend_part(queries: Queries, keys: Keys, pattern: Pattern, backend: Backend, searching: bool) -> Partial:
    target, (rows, _, source, _) = queries.vectors.shape[3], keys.values.shape
    if keys.ancestors is not None:
        return attend_by_index(queries, keys, pattern)
    if rows != (batch := len(queries.vectors)):
        # Each of an input's rows has keys of its own.
        apart = Queries(regroup(queries.vectors, rows, axis=3), queries.tokens.regroup(rows))
        partial = _attend_part(apart, keys, pattern, backend, searching)
        return jax.tree.map(lambda array: regroup(array, batch, axis=3), partial)
    if backend == "dense" or (pattern.keep_logits and not searching):
        return attend_densely(queries, keys, pattern)
    if searching:
        return _attend_in_search(queries, keys, pattern)
    if backend == "pallas" and target > 1:
        from ..kernels.gpu.flash import flash_forward  # Pallas takes a while to import.

        return attend_blockwise(queries, keys.by_row(), pattern, TILE_SHAPE, flash_forward)
    # Tiles pay off sooner when the mask hides some.
    limit = DENSE_LOGITS if pattern.mask.lookahead is None else math.prod(TILE_SHAPE)
    if backend == "blockwise" or target * source > limit:
        return attend_blockwise(queries, keys.by_row(), pattern, TILE_SHAPE)
    return attend_densely(queries, keys, pattern)


@functools.partial(jax.jit, static_argnames=("backend", "searching"))
def attend(
    queries: Queries, parts: Sequence[Keys], pattern: Pattern, backend: Backend = "auto", searching: bool = False
) -> Partial:
    """Attention over all the parts as if they were one set of keys.

    When `searching`, the queries are one step of each beam.
    """
    partials = [_attend_part(queries, keys, pattern, backend, searching) for keys in parts if keys.values.shape[2]]
    return functools.reduce(Partial.merge, partials or [Partial.nothing(queries.vectors.shape)])
