"""Decodes any number of requests in fixed slots, refilling each slot as its row finishes."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..decoding import cache as caches
from ..decoding import loop
from ..decoding.hypotheses import Hypotheses
from ..decoding.plan import Plan
from ..decoding.prefixes import pad_prefixes
from ..decoding.scores import make_tokens_to_scores
from ..decoding.state import SearchState
from ..layers.decoder import Decoder
from ..layers.models import EncoderDecoder, Model
from .shapes import Request, Shape, bucket, groups

# How many requests are read ahead and sorted by length.
LOOK_AHEAD = 4096

# The arguments of `loop.init` for a few prefilled inputs.
Staged = tuple[Any, ...]


@functools.partial(jax.jit, static_argnames="width")
def _encode(model: EncoderDecoder, ids: Array, lengths: Array, width: int) -> Float[Array, "batch width dim"]:
    return jnp.pad(model.encode(ids, lengths=lengths), ((0, 0), (0, width - ids.shape[1]), (0, 0)))


@functools.partial(jax.jit, static_argnames="steps")
def _prefill(
    decoder: Decoder, prefix: Array, lengths: Array, settings: Any, source: dict[str, Array], steps: int
) -> Staged:
    capacity = prefix.shape[1] - 1
    cache = decoder.prefill_states(
        prefix[:, :-1], lengths=lengths - 1, max_sequence_length=capacity + steps, prompt_capacity=capacity, **source
    )
    return cache, prefix, lengths, settings, caches.room(cache, settings.limit(lengths), lengths - 1)


def _started(plan: Plan, staged: Staged, rows: Int[Array, " count"]) -> SearchState:
    def take(path: Any, leaf: Array) -> Array:
        if leaf.shape[:1] != staged[1].shape[:1]:
            raise ValueError(
                f"rows start at different times, so the state at {jax.tree_util.keystr(path)} needs one each"
            )
        return leaf[rows]

    return loop.init(plan, *jax.tree.map_with_path(take, staged))


@functools.partial(jax.jit, static_argnames=("plan", "slots"))
def _start(plan: Plan, staged: Staged, slots: int) -> SearchState:
    """The staged rows in the first slots, and finished copies in the rest."""
    index, count = jnp.arange(slots), len(staged[1])
    state = _started(plan, staged, index % count)
    return state.replace(done=state.done | (index >= count))


@functools.partial(jax.jit, static_argnames="plan", donate_argnames="state")
def _refill(plan: Plan, state: SearchState, slot: Int[Array, ""], staged: Staged, row: Int[Array, ""]) -> SearchState:
    """Overwrites all of a slot: a weight of 0 would not hide a stale NaN."""

    def write(path: Any, old: Array, new: Array) -> Array:
        if not new.ndim:
            raise ValueError(
                f"rows start at different times, so the state at {jax.tree_util.keystr(path)} needs one each"
            )
        return jax.lax.dynamic_update_slice_in_dim(old, new, slot * len(new), 0)

    return jax.tree.map_with_path(write, state, _started(plan, staged, row[None]))


@functools.partial(jax.jit, static_argnames="plan", donate_argnames="state")
def _advance(
    plan: Plan, decoder: Decoder, state: SearchState, busy: Bool[Array, " slots"]
) -> tuple[SearchState, Hypotheses]:
    """Steps until a busy slot's row is done."""
    step = functools.partial(loop.step, plan, make_tokens_to_scores(decoder))
    state = jax.lax.while_loop(lambda state: ~(state.done & busy).any(), step, state.replace(done=state.done | ~busy))
    return state, loop.finish(plan, state)


def _stage(
    model: Model, plan: Plan, shape: Shape, requests: Sequence[Request]
) -> Iterator[tuple[Request, Staged, int]]:
    """Prefills a few requests whenever the next is asked for."""
    for start in range(0, len(requests), shape.staged):
        real = requests[start : start + shape.staged]
        batch = [*real, *[real[-1]] * (shape.staged - len(real))]
        decoder, source = model, {}
        if isinstance(model, EncoderDecoder):
            sources = [request.source or [] for request in batch]
            ids, lengths = pad_prefixes(sources, width=bucket(max(map(len, sources)), 32))
            decoder = model.decoder
            source = {
                "cross_attention_data": _encode(model, ids, lengths, shape.source),
                "cross_attention_lengths": lengths,
            }
        prefix, lengths = pad_prefixes([request.prefix for request in batch], width=shape.prompt + 1)
        settings = jax.tree.map(lambda *rows: np.concatenate(rows), *(request.settings for request in batch))
        staged = _prefill(decoder, prefix, lengths, settings, source, plan.steps)
        yield from ((request, staged, row) for row, request in enumerate(real))


def _decode_group(
    model: Model, plan: Plan, shape: Shape, requests: Sequence[Request]
) -> Iterator[tuple[int, Hypotheses]]:
    decoder = model.decoder if isinstance(model, EncoderDecoder) else model
    waiting = _stage(model, plan, shape, requests)
    first = list(itertools.islice(waiting, shape.staged))
    state = _start(plan, first[0][1], shape.slots)
    busy = {slot: request.index for request, _, slot in first}
    del first
    while True:
        free = [slot for slot in range(shape.slots) if slot not in busy]
        for slot, (request, staged, row) in zip(free, waiting, strict=False):
            state, busy[slot] = _refill(plan, state, np.int32(slot), staged, np.int32(row)), request.index
        if not busy:
            return
        state, found = _advance(plan, decoder, state, np.isin(np.arange(shape.slots), list(busy)))
        done, found = jax.device_get((state.done, found))
        for slot in [slot for slot in busy if done[slot]]:
            yield busy.pop(slot), jax.tree.map(lambda array, slot=slot: array[slot], found)


def decode(
    model: Model, plan: Plan, requests: Iterable[Request], slots: int | None
) -> Iterator[tuple[int, Hypotheses]]:
    """Each request's index and its row of hypotheses, as they finish."""
    config = model.config.decoder if isinstance(model, EncoderDecoder) else model.config
    requests = iter(requests)
    while window := list(itertools.islice(requests, LOOK_AHEAD)):
        for shape, group in groups(config, plan, window, slots):
            yield from _decode_group(model, plan, shape, group)
