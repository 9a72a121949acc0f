"""Prefills a few requests together, at the sizes of the slots that they will go into."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from ...decoding import cache as caches
from ...decoding.bounded import bounded_jit
from ...decoding.growth import overlaid
from ...decoding.model import Capacity, Source, SourceSpec
from ...decoding.partition import Partitioned
from ...decoding.prefixes import pad_prefixes
from ...decoding.settings import UNLIMITED, Settings
from ...layers.sharding import by_heads
from .devices import Replica
from .prompts import FEWEST_SHARED, KeptPrompts, shared_length
from .requests import Request
from .shapes import Shape, bucket


class Staged(NamedTuple):
    """Some prefilled inputs. `room` is how many steps each one's cache can take."""

    cache: Any
    prefix: Any
    lengths: Any
    settings: Settings
    room: Any


class _Begun(NamedTuple):
    """A cache that holds the first `held` tokens of each row's prompt."""

    cache: Any
    held: Any


def _empty_cache(model: Partitioned, rows: int, capacity: Capacity) -> Any:
    return model.whole().prefill_cache(jnp.zeros((rows, 0), jnp.int32), jnp.zeros(rows, jnp.int32), None, capacity)


# Without a weight among a program's arguments, its outputs would not be pinned to the weights' device.
@bounded_jit(keep_unused=True)
def _blank(model: Partitioned, *, rows: int, capacity: Capacity, mesh: Mesh | None) -> _Begun:
    return by_heads(_Begun(_empty_cache(model, rows, capacity), jnp.zeros(rows, jnp.int32)), mesh)


@bounded_jit()
def _resumed(
    model: Partitioned,
    kept: Any,
    rows: Int[Array, " rows"],
    shared: Int[Array, " rows"],
    *,
    capacity: Capacity,
    mesh: Mesh | None,
) -> _Begun:
    """The first `shared` tokens of some rows of a kept cache, in a cache of this capacity."""
    empty = _empty_cache(model, len(rows), capacity)
    copied = overlaid(jax.tree.map(lambda leaf: leaf[rows], kept), empty)
    # A NaN reaches even the tokens before it, since a weight of 0 does not hide it.
    finite = [
        jnp.isfinite(leaf.reshape(len(leaf), -1).sum(axis=1, dtype=jnp.float32)) for leaf in jax.tree.leaves(kept)
    ]
    usable = (shared > 0) & jnp.stack(finite).all(axis=0)[rows]

    def choose(copy: Array, blank: Array) -> Array:
        return jnp.where(usable.reshape(-1, *[1] * (copy.ndim - 1)), copy, blank)

    held = jnp.where(usable, shared, 0)
    cache = model.whole().restart_cache(jax.tree.map(choose, copied, empty), held, capacity)
    return by_heads(_Begun(cache, held), mesh)


@bounded_jit(keep_unused=True, donate_argnums=1)
def _prefill(
    model: Partitioned,
    begun: _Begun | None,
    prefix: Any,
    lengths: Any,
    source: Source | None,
    *,
    capacity: Capacity,
    mesh: Mesh | None,
) -> tuple[Any, Int[Array, " rows"]]:
    """The cache, and how many steps each row has room for."""
    if begun is None:
        cache = model.whole().prefill_cache(prefix[:, :-1], lengths - 1, source, capacity)
    else:
        places = begun.held[:, None] + jnp.arange(capacity.prompt)[None]
        rest = jnp.take_along_axis(prefix, places, axis=1, mode="clip")
        cache = model.whole().extend_cache(begun.cache, rest, lengths - 1 - begun.held)
    return by_heads((cache, caches.room(cache, jnp.full_like(lengths, capacity.steps), lengths - 1)), mesh)


def _source(spec: SourceSpec | None, shape: Shape, requests: Sequence[Request]) -> Source | None:
    first = requests[0].source
    if spec is None or first is None:
        return None
    most = spec.max_positions if spec.is_audio else None
    lengths = np.array([request.source_length for request in requests], np.int32)
    width = min(bucket(int(lengths.max()), 64), shape.capacity.source, most or UNLIMITED)
    values = np.zeros((len(requests), width, *first.shape[1:]), first.dtype)
    biases = None if shape.bias_shape is None else np.zeros((len(requests), *shape.bias_shape, width), np.float32)
    for row, request in enumerate(requests):
        values[row, : lengths[row]] = request.source
        if biases is not None and request.biases is not None:
            steps = None if request.biases.shape[1] == 1 else request.biases.shape[1]
            biases[row, :, :steps, : request.biases.shape[2]] = request.biases
    return Source(values, lengths, biases)


def _prompt(request: Request) -> np.ndarray:
    """The tokens that a request's cache holds before its first step."""
    return np.array(request.prefix[:-1], np.int32)


class Prefiller:
    """Prefills one call's requests on one replica, starting from the kept prompts where the model can."""

    def __init__(self, replica: Replica, kept: KeptPrompts) -> None:
        self.replica = replica
        self._kept = kept
        self._setting = kept.setting_of(replica)
        self._call = object()

    def stage(self, shape: Shape, rows: int, requests: Sequence[Request]) -> Staged:
        """Prefills at most `rows` requests."""
        if self._shares_more_than_is_kept(requests):
            self.stage(shape, rows, requests[:1])
        staged = self._staged(shape, rows, requests, outline=False)
        prompts = list(map(_prompt, requests))
        if self.replica.spec.resumes and FEWEST_SHARED <= max(map(len, prompts)) <= self._longest_kept:
            self._kept.keep(staged.cache, prompts, self._call, self._setting)
        return staged

    def outline(self, shape: Shape, rows: int, requests: Sequence[Request]) -> Staged:
        """The shapes of what `stage` would give. The real call reuses the trace."""
        return self._staged(shape, rows, requests, outline=True)

    @property
    def _longest_kept(self) -> int:
        """A longer prompt has overwritten its first keys."""
        return self.replica.spec.window or UNLIMITED

    def _shares_more_than_is_kept(self, requests: Sequence[Request]) -> bool:
        if not self.replica.spec.resumes or len(requests) < 2:
            return False
        first, *others = map(_prompt, requests)
        common = min(shared_length(first, other) for other in others)
        if common < FEWEST_SHARED or len(first) > self._longest_kept:
            return False
        match = self._kept.find([first], self._call, self._setting)
        return match is None or common >= int(match.shared[0]) + FEWEST_SHARED

    def _begin(self, capacity: Capacity, rows: int, requests: Sequence[Request], outline: bool) -> _Begun | None:
        model = self.replica.model
        sizes = {"capacity": capacity, "mesh": self.replica.mesh}
        if not self.replica.spec.resumes or not capacity.prompt:
            return None
        if outline:
            return _blank.eval_shape(model, rows=rows, **sizes)
        match = self._kept.find(list(map(_prompt, requests)), self._call, self._setting)
        if match is None:
            return _blank(model, rows=rows, **sizes)
        spare = (0, rows - len(requests))
        return _resumed(model, match.cache, np.pad(match.rows, spare), np.pad(match.shared, spare), **sizes)

    def _staged(self, shape: Shape, rows: int, requests: Sequence[Request], outline: bool) -> Staged:
        # A search that grows is bounded by its own limit, so every limit shares this program.
        capacity = shape.with_steps(UNLIMITED).capacity if shape.grows else shape.capacity
        last = requests[-1]
        source = None if last.source is None else last.source[:1]
        filler = dataclasses.replace(last, prefix=last.prefix[:1], source=source, biases=None)
        batch = [*requests, *[filler] * (rows - len(requests))]
        prefix, lengths = pad_prefixes([request.prefix for request in batch], width=capacity.prompt + 1)
        settings = jax.tree.map(lambda *each: np.concatenate(each), *(request.settings for request in batch))
        begun = self._begin(capacity, rows, requests, outline)
        run = _prefill.eval_shape if outline else _prefill
        sources = _source(self.replica.spec.source, shape, batch)
        cache, room = run(
            self.replica.model, begun, prefix, lengths, sources, capacity=capacity, mesh=self.replica.mesh
        )
        return Staged(cache, prefix, lengths, settings, room)
