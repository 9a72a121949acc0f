"""A fixed set of slots that step together, and the compiled programs that fill and run them."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int

from ...decoding import loop
from ...decoding.hypotheses import EMPTY, Hypotheses
from ...decoding.plan import Plan
from ...decoding.scores import make_tokens_to_scores
from ...decoding.state import SearchState
from ...layers.models.decoder import Decoder
from ...layers.models.whole import decoder_of
from ...layers.sharding import by_heads
from .devices import Replica
from .prefill import Ready, Staged


def _per_row(path: Any, leaf: Array) -> Array:
    if not leaf.ndim:
        name = jax.tree_util.keystr(path)
        raise ValueError(f"the state at {name} is a scalar, but rows start at different times; give it a batch axis")
    return leaf


def _slot(state: SearchState, slot: Int[Array, ""]) -> SearchState:
    def read(leaf: Array) -> Array:
        size = len(leaf) // len(state.step)
        return jax.lax.dynamic_slice_in_dim(leaf, slot * size, size, allow_negative_indices=False)

    return jax.tree.map(read, state)


def _written(state: SearchState, slot: Int[Array, ""], new: SearchState) -> SearchState:
    def write(old: Array, new: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(old, new, slot * len(new), 0, allow_negative_indices=False)

    return jax.tree.map(write, state, new)


def _repeated(plan: Plan, staged: Staged, row: Int[Array, ""], count: int) -> SearchState:
    def repeat(path: Any, leaf: Array) -> Array:
        return jnp.broadcast_to(jax.lax.dynamic_index_in_dim(_per_row(path, leaf), row), (count, *leaf.shape[1:]))

    return jax.tree.map_with_path(_per_row, loop.init(plan, *jax.tree.map_with_path(repeat, staged)))


@functools.partial(jax.jit, static_argnames=("mesh", "count"))
def _start(
    plan: Plan, mesh: Mesh | None, decoder: Decoder, staged: Staged, row: Int[Array, ""], count: int
) -> SearchState:
    """One staged row in every slot."""
    state = _repeated(plan, staged, row, count)
    return by_heads(loop.with_notes(plan, make_tokens_to_scores(decoder, attention=True), state), mesh)


@functools.partial(jax.jit, static_argnames="mesh", donate_argnames="state")
def _refill(
    plan: Plan, mesh: Mesh | None, state: SearchState, slot: Int[Array, ""], staged: Staged, row: Int[Array, ""]
) -> SearchState:
    """Overwrites a slot, since a weight of 0 would not hide a stale NaN. Notes are only read once rewritten."""
    written = _written(state.replace(notes=None), slot, _repeated(plan, staged, row, 1))
    return by_heads(written.replace(notes=state.notes), mesh)


@functools.partial(jax.jit, donate_argnames="state")
def _move(state: SearchState, slot: Int[Array, ""], other: SearchState, row: Int[Array, ""]) -> SearchState:
    return _written(state, slot, _slot(other, row))


@functools.partial(jax.jit, static_argnames="mesh", donate_argnames="state")
def _advance(
    plan: Plan,
    mesh: Mesh | None,
    decoder: Decoder,
    state: SearchState,
    busy: Bool[Array, " slots"],
    once: Bool[Array, ""],
) -> SearchState:
    """Steps until a busy slot's row is done, or only `once`."""
    step, before = make_tokens_to_scores(decoder, attention=plan.observes), state.step

    def going(state: SearchState) -> Array:
        return ~(busy & (state.done | (once & (state.step > before)))).any()

    state = state.replace(done=state.done | ~busy)
    return by_heads(jax.lax.while_loop(going, functools.partial(loop.step, plan, step), state), mesh)


@jax.jit
def _found(plan: Plan, state: SearchState, slot: Int[Array, ""]) -> Hypotheses:
    return jax.tree.map(lambda leaf: leaf[0], loop.finish(plan, _slot(state, slot)))


class Slots:
    """Decodes `first`, and whatever it finds in `waiting` when it has free slots.

    A half-empty step costs as much as a full one, so at the end one of two partners takes over the other's rows.
    """

    def __init__(
        self,
        replica: Replica,
        plan: Plan,
        count: int,
        first: Ready,
        waiting: Iterator[Ready],
        partner: "Slots | None" = None,
    ) -> None:
        decoder, mesh = decoder_of(replica.model), replica.mesh
        plan = jax.device_put(plan, mesh and NamedSharding(mesh, PartitionSpec()))
        self._decoder, self._mesh, self._plan, self._count, self._waiting = decoder, mesh, plan, count, waiting
        self._state, self._busy = _start(plan, mesh, decoder, *first[1:], count), {0: first[0]}
        # Compiled here, because `advance` may run on another thread, which JAX's context managers do not reach.
        lowered = _advance.lower(plan, mesh, decoder, self._state, self._busy_slots(), np.False_)
        # At level 3, LLVM unrolls a loop over one head's features before it can vectorise it.
        self._advance = lowered.compile({"xla_backend_optimization_level": 2} if jax.default_backend() == "cpu" else {})
        self._found = _found.lower(plan, self._record(), np.int32(0)).compile()
        self._partner = partner
        self._arriving: list[tuple[int, SearchState, np.int32]] = []
        if partner is not None:
            # Compiled now, because whether rows ever move depends on timing.
            self._move = _move.lower(self._state, np.int32(0), self._state, np.int32(0)).compile()
            partner._partner, partner._move = self, self._move

    def _busy_slots(self) -> Bool[np.ndarray, " slots"]:
        return np.isin(np.arange(self._count), list(self._busy))

    def _free(self) -> list[int]:
        return [slot for slot in range(self._count) if slot not in self._busy]

    def _record(self) -> SearchState:
        return self._state.replace(cache=None, processor_state=None, history=None)

    def refill(self) -> bool:
        """Whether there is anything left to decode."""
        while self._arriving:
            (index, *row), slot = self._arriving.pop(), self._free()[0]
            self._state, self._busy[slot] = self._move(self._state, np.int32(slot), *row), index
        for slot, (index, *row) in zip(self._free(), self._waiting, strict=False):
            self._state, self._busy[slot] = _refill(self._plan, self._mesh, self._state, np.int32(slot), *row), index
        # The partner may be stepping on another thread, but that only frees more of its slots.
        if (partner := self._partner) and self._free() and len(self._busy) <= len(partner._free()):
            partner._arriving = [(index, self._state, np.int32(slot)) for slot, index in self._busy.items()]
            self._busy, self._partner, partner._partner = {}, None, None
        return bool(self._busy)

    def advance(self, once: bool = False) -> list[tuple[int, Hypotheses]]:
        """The next requests to finish, by index. With `once`, it takes one step, and there may be none."""
        self._state = self._advance(self._plan, self._decoder, self._state, self._busy_slots(), np.bool_(once))
        done = np.array(self._state.done)
        found = {slot: self._found(self._plan, self._record(), np.int32(slot)) for slot in self._busy if done[slot]}
        return [(self._busy.pop(slot), row) for slot, row in jax.device_get(found).items()]

    def agreed(self, slot: int) -> list[int]:
        """The tokens that start each of a row's live beams and best finished sequences, and so its every result."""
        state = self._state
        history, sums, start, step = (
            np.array(a)[slot] for a in (state.history, state.sums, state.prefix_length, state.step)
        )
        rows = history[sums > -np.inf, start : start + step].tolist()
        if (np.array(state.finished.reason)[slot] != EMPTY).any():
            found = jax.device_get(self._found(self._plan, self._record(), np.int32(slot)))
            rows += [
                tokens[:length].tolist() for tokens, length in zip(found.tokens, found.lengths, strict=True) if length
            ]
        return [column[0] for column in itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*rows, strict=False))]
