"""A fixed set of slots that step together, and the compiled programs that fill and run them."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ..decoding import cache as caches
from ..decoding import loop
from ..decoding.hypotheses import Hypotheses
from ..decoding.plan import Plan
from ..decoding.prefixes import pad_prefixes
from ..decoding.scores import make_tokens_to_scores
from ..decoding.state import SearchState
from ..layers.decoder import Decoder
from ..layers.models import EncoderDecoder, Model
from .shapes import Request, Shape

# The arguments of `loop.init` for a few prefilled inputs.
Staged = tuple[Any, ...]
# A request's index, and its row among some staged inputs.
Ready = tuple[int, Staged, np.int32]


@functools.partial(jax.jit, static_argnames=("steps", "source_width"))
def _prefill(
    model: Model, prefix: Array, lengths: Array, settings: Any, source: Any, steps: int, source_width: int
) -> Staged:
    capacity = prefix.shape[1] - 1
    sizes = {"max_sequence_length": capacity + steps, "prompt_capacity": capacity}
    cache = model.prefill_states(prefix[:, :-1], lengths=lengths - 1, **sizes, **source)
    if isinstance(model, EncoderDecoder):
        # The source is encoded at its own width, and only then widened to the slots'. Segment 0 is padding.
        data = jnp.zeros((len(prefix), source_width, model.config.decoder.dim))
        wide = jax.eval_shape(lambda: model.decoder.init_states(len(prefix), cross_attention_data=data, **sizes))
        cache = jax.tree.map(_widened, cache, wide)
    return cache, prefix, lengths, settings, caches.room(cache, settings.limit(lengths), lengths - 1)


def _widened(array: Array, like: jax.ShapeDtypeStruct) -> Array:
    return jnp.pad(array, [(0, wanted - size) for size, wanted in zip(array.shape, like.shape, strict=True)])


def prefilled(model: Model, plan: Plan, shape: Shape, requests: Sequence[Request]) -> Iterator[Ready]:
    """Prefills a few more requests whenever it runs out."""
    for start in range(0, len(requests), shape.staged):
        real = requests[start : start + shape.staged]
        batch, source = [*real, *[real[-1]] * (shape.staged - len(real))], {}
        if isinstance(model, EncoderDecoder):
            sources = [request.source or [] for request in batch]
            ids, lengths = pad_prefixes(sources, width=shape.encoder_width(max(map(len, sources))))
            source = {"source_ids": ids, "source_lengths": lengths}
        prefix, lengths = pad_prefixes([request.prefix for request in batch], width=shape.prompt + 1)
        settings = jax.tree.map(lambda *rows: np.concatenate(rows), *(request.settings for request in batch))
        staged = _prefill(model, prefix, lengths, settings, source, plan.steps, shape.source)
        yield from ((request.index, staged, np.int32(row)) for row, request in enumerate(real))


def _per_row(path: Any, leaf: Array) -> Array:
    if not leaf.ndim:
        name = jax.tree_util.keystr(path)
        raise ValueError(f"the state at {name} is a scalar, but rows start at different times; give it a batch axis")
    return leaf


@functools.partial(jax.jit, static_argnames=("plan", "slots"))
def _start(plan: Plan, staged: Staged, row: Int[Array, ""], slots: int) -> SearchState:
    """One staged row in every slot."""

    def repeat(path: Any, leaf: Array) -> Array:
        return jnp.broadcast_to(jax.lax.dynamic_index_in_dim(_per_row(path, leaf), row), (slots, *leaf.shape[1:]))

    return jax.tree.map_with_path(_per_row, loop.init(plan, *jax.tree.map_with_path(repeat, staged)))


@functools.partial(jax.jit, static_argnames="plan", donate_argnames="state")
def _refill(plan: Plan, state: SearchState, slot: Int[Array, ""], staged: Staged, row: Int[Array, ""]) -> SearchState:
    """Overwrites all of a slot: a weight of 0 would not hide a stale NaN."""

    def write(old: Array, new: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(old, new, slot * len(new), 0, allow_negative_indices=False)

    return jax.tree.map(write, state, _start(plan, staged, row, 1))


@functools.partial(jax.jit, static_argnames="plan", donate_argnames="state")
def _advance(
    plan: Plan, decoder: Decoder, state: SearchState, busy: Bool[Array, " slots"]
) -> tuple[SearchState, Hypotheses]:
    """Steps until a busy slot's row is done."""
    step = functools.partial(loop.step, plan, make_tokens_to_scores(decoder))
    state = jax.lax.while_loop(lambda state: ~(state.done & busy).any(), step, state.replace(done=state.done | ~busy))
    return state, loop.finish(plan, state)


class Stream:
    """Decodes `first`, and whatever it finds in `waiting` when it has free slots."""

    def __init__(self, decoder: Decoder, plan: Plan, slots: int, first: Ready, waiting: Iterator[Ready]) -> None:
        self._decoder, self._plan, self._slots, self._waiting = decoder, plan, slots, waiting
        self._state, self._busy = _start(plan, *first[1:], slots), {0: first[0]}
        # Compiled here, because `advance` may run on another thread, which JAX's context managers do not reach.
        self._program = _advance.lower(plan, decoder, self._state, self._busy_slots()).compile()

    def _busy_slots(self) -> Bool[np.ndarray, " slots"]:
        return np.isin(np.arange(self._slots), list(self._busy))

    def refill(self) -> bool:
        """Whether there is anything left to decode."""
        free = [slot for slot in range(self._slots) if slot not in self._busy]
        for slot, (index, *row) in zip(free, self._waiting, strict=False):
            self._state, self._busy[slot] = _refill(self._plan, self._state, np.int32(slot), *row), index
        return bool(self._busy)

    def advance(self) -> list[tuple[int, Hypotheses]]:
        """The next requests to finish, by index."""
        self._state, found = self._program(self._decoder, self._state, self._busy_slots())
        done, found = jax.device_get((self._state.done, found))
        finished = [slot for slot in self._busy if done[slot]]
        return [(self._busy.pop(slot), jax.tree.map(operator.itemgetter(slot), found)) for slot in finished]
