"""Prefills a few requests together, at the sizes of the slots that they will go into."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from ...decoding import cache as caches
from ...decoding.prefixes import pad_prefixes
from ...decoding.settings import Settings
from ...layers.models.whole import EncoderDecoder, Model
from ...layers.sharding import by_heads
from .devices import Replica
from .shapes import Request, Shape


class Staged(NamedTuple):
    """The arguments of `loop.init`."""

    cache: Any
    prefix: Int[Array, "batch width"]
    lengths: Int[Array, " batch"]
    settings: Settings
    limit: Int[Array, " batch"]


# A request's index, and its row among some staged inputs.
Ready = tuple[int, Staged, np.int32]


@functools.partial(jax.jit, static_argnames=("steps", "source_width", "mesh"))
def _prefill(
    model: Model,
    prefix: Array,
    lengths: Array,
    settings: Settings,
    source: Any,
    steps: int,
    source_width: int,
    mesh: Mesh | None,
) -> Staged:
    capacity = prefix.shape[1] - 1
    sizes = {"max_sequence_length": capacity + steps, "prompt_capacity": capacity}
    cache = model.prefill_states(prefix[:, :-1], lengths=lengths - 1, **sizes, **source)
    if isinstance(model, EncoderDecoder):
        # The source is encoded at its own width, and only then widened to the slots'. Segment 0 is padding.
        data = jnp.zeros((len(prefix), source_width, model.config.decoder.dim))
        wide = jax.eval_shape(lambda: model.decoder.init_states(len(prefix), cross_attention_data=data, **sizes))
        cache = jax.tree.map(_widened, cache, wide)
    limit = caches.room(cache, settings.limit(lengths), lengths - 1)
    return by_heads(Staged(cache, prefix, lengths, settings, limit), mesh)


def _widened(array: Array, like: jax.ShapeDtypeStruct) -> Array:
    return jnp.pad(array, [(0, wanted - size) for size, wanted in zip(array.shape, like.shape, strict=True)])


def stage(replica: Replica, steps: int, shape: Shape, requests: Sequence[Request]) -> Staged:
    """The last request is repeated to fill `shape.staged` rows."""
    batch, source = [*requests, *[requests[-1]] * (shape.staged - len(requests))], {}
    if isinstance(replica.model, EncoderDecoder):
        sources = [request.source or [] for request in batch]
        ids, lengths = pad_prefixes(sources, width=shape.encoder_width(max(map(len, sources))))
        source = {"source_ids": ids, "source_lengths": lengths}
    prefix, lengths = pad_prefixes([request.prefix for request in batch], width=shape.prompt + 1)
    settings = jax.tree.map(lambda *rows: np.concatenate(rows), *(request.settings for request in batch))
    return _prefill(replica.model, prefix, lengths, settings, source, steps, shape.source, replica.mesh)


def prefilled(replica: Replica, steps: int, shape: Shape, requests: Sequence[Request]) -> Iterator[Ready]:
    """Prefills a few more requests whenever it runs out."""
    for start in range(0, len(requests), shape.staged):
        real = requests[start : start + shape.staged]
        staged = stage(replica, steps, shape, real)
        yield from ((request.index, staged, np.int32(row)) for row, request in enumerate(real))
