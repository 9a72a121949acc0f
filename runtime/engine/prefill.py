"""Prefills a few requests together, at the sizes of the slots that they will go into."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from ...decoding import cache as caches
from ...decoding.bounded import bounded_jit
from ...decoding.model import Capacity, Source
from ...decoding.partition import Partitioned
from ...decoding.prefixes import pad_prefixes
from ...decoding.settings import Settings
from ...layers.sharding import by_heads
from .devices import Replica
from .requests import Request
from .shapes import Shape


class Staged(NamedTuple):
    """Some prefilled inputs, as the arguments of `loop.init`."""

    cache: Any
    prefix: Any
    lengths: Any
    settings: Settings
    limit: Any


class Ready(NamedTuple):
    """A request, and its row among some staged inputs."""

    request: Request
    staged: Staged
    row: np.int32


# An empty prompt reads no weight, and without any the outputs would not be pinned to their device.
@bounded_jit(keep_unused=True)
def _prefill(
    model: Partitioned,
    prefix: Any,
    lengths: Any,
    settings: Settings,
    source: Source | None,
    *,
    capacity: Capacity,
    mesh: Mesh | None,
) -> Staged:
    cache = model.whole().prefill_cache(prefix[:, :-1], lengths - 1, source, capacity)
    limit = caches.room(cache, settings.limit(lengths), lengths - 1)
    return by_heads(Staged(cache, prefix, lengths, settings, limit), mesh)


def _source(shape: Shape, requests: Sequence[Request]) -> Source | None:
    first = requests[0].source
    if first is None:
        return None
    lengths = np.array([request.source_length for request in requests], np.int32)
    width = shape.encoder_width(int(lengths.max()))
    values = np.zeros((len(requests), width, *first.shape[1:]), first.dtype)
    biases = None if shape.bias_shape is None else np.zeros((len(requests), *shape.bias_shape, width), np.float32)
    for row, request in enumerate(requests):
        values[row, : lengths[row]] = request.source
        if biases is not None and request.biases is not None:
            steps = None if request.biases.shape[1] == 1 else request.biases.shape[1]
            biases[row, :, :steps, : lengths[row]] = request.biases
    return Source(values, lengths, biases)


def _arguments(replica: Replica, shape: Shape, requests: Sequence[Request]) -> tuple[Any, ...]:
    """The arrays that `_prefill` takes. The last request is repeated to fill `shape.staged` rows."""
    batch = [*requests, *[requests[-1]] * (shape.staged - len(requests))]
    prefix, lengths = pad_prefixes([request.prefix for request in batch], width=shape.capacity.prompt + 1)
    settings = jax.tree.map(lambda *rows: np.concatenate(rows), *(request.settings for request in batch))
    return replica.model, prefix, lengths, settings, _source(shape, batch)


def stage(replica: Replica, shape: Shape, requests: Sequence[Request]) -> Staged:
    """Prefills at most `shape.staged` requests."""
    return _prefill(*_arguments(replica, shape, requests), capacity=shape.capacity, mesh=replica.mesh)


def outline(replica: Replica, shape: Shape, requests: Sequence[Request]) -> Staged:
    """The shapes of what `stage` would give for the first of these requests. The real call reuses the trace."""
    arguments = _arguments(replica, shape, requests[: shape.staged])
    return _prefill.eval_shape(*arguments, capacity=shape.capacity, mesh=replica.mesh)


def prefilled(replica: Replica, shape: Shape, requests: Sequence[Request]) -> Iterator[Ready]:
    """Each request in turn. It prefills a few more whenever it runs out."""
    for start in range(0, len(requests), shape.staged):
        some = requests[start : start + shape.staged]
        staged = stage(replica, shape, some)
        yield from (Ready(request, staged, np.int32(row)) for row, request in enumerate(some))
