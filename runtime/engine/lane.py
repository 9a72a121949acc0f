"""A lane: a fixed set of slots that step together on one thread, each decoding one input at a time."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Bool

from ...decoding.hypotheses import EMPTY, Hypotheses
from ...decoding.plan import Plan
from ...decoding.state import SearchState
from ...layers.kernels import platform
from . import programs
from .devices import Replica
from .prefill import Ready
from .requests import Request


class Answer(NamedTuple):
    """A request and its row of hypotheses, on the host."""

    request: Request
    hypotheses: Hypotheses


class _Handover(NamedTuple):
    """A search that is under way in a slot of another lane's state."""

    request: Request
    state: SearchState
    slot: np.int32


def _steps_at_once(replica: Replica, rows: int) -> int:
    """How many steps take about half a second. Fewer than 16 rows cost as much, in reading the weights."""
    products = max(rows, 16) * sum(array.size for array in replica.model.arrays)
    return int(np.clip(platform.current().products_at_once // max(products, 1), 1, 256))


class Lane:
    """Decodes `first`, and whatever it finds in `waiting` when it has free slots.

    A half-empty step costs as much as a full one, so at the end one of two partners takes over the other's searches.
    """

    def __init__(
        self,
        replica: Replica,
        plan: Plan,
        slots: int,
        first: Ready,
        waiting: Iterator[Ready],
        partner: "Lane | None" = None,
    ) -> None:
        self._model = replica.model
        self._mesh = replica.mesh
        self._plan = jax.device_put(plan, replica.mesh and NamedSharding(replica.mesh, PartitionSpec()))
        self._slots = slots
        self._steps_at_once = _steps_at_once(replica, slots * plan.strategy.num_rows)
        self._waiting = waiting
        self._state = programs.start(self._plan, self._model, first.staged, first.row, mesh=self._mesh, count=slots)
        self._busy = {0: first.request}
        self._arriving: list[_Handover] = []
        self._partner = partner
        # Compiled here, because `advance` may run on another thread, which JAX's context managers do not reach.
        lowered = programs.advance.lower(
            self._plan, self._model, self._state, self._is_busy(), np.int32(1), mesh=self._mesh
        )
        self._advance = lowered.compile()
        self._results = programs.results.lower(self._plan, self._record(), np.int32(0)).compile()
        if partner is not None:
            # Compiled now, because whether searches ever move depends on timing.
            self._move = programs.move.lower(self._state, np.int32(0), self._state, np.int32(0)).compile()
            partner._partner = self
            partner._move = self._move

    def _is_busy(self) -> Bool[np.ndarray, " slots"]:
        return np.isin(np.arange(self._slots), list(self._busy))

    def _free(self) -> list[int]:
        return np.flatnonzero(~self._is_busy()).tolist()

    def _record(self) -> SearchState:
        """The part of the state that results are read from."""
        return self._state.replace(cache=None, processor_state=None, history=None)

    def refill(self) -> bool:
        """Fills the free slots, and says whether there is anything left to decode."""
        while self._arriving:
            arrival = self._arriving.pop()
            slot = self._free()[0]
            self._state = self._move(self._state, np.int32(slot), arrival.state, arrival.slot)
            self._busy[slot] = arrival.request
        for slot, ready in zip(self._free(), self._waiting, strict=False):
            self._state = programs.refill(
                self._plan, self._state, np.int32(slot), ready.staged, ready.row, mesh=self._mesh
            )
            self._busy[slot] = ready.request
        self._hand_over_if_all_fit()
        return bool(self._busy)

    def _hand_over_if_all_fit(self) -> None:
        partner = self._partner
        # The partner may be stepping on another thread, but that only frees more of its slots.
        if partner is None or not self._free() or len(self._busy) > len(partner._free()):
            return
        partner._arriving = [_Handover(request, self._state, np.int32(slot)) for slot, request in self._busy.items()]
        partner._partner = None
        self._partner = None
        self._busy = {}

    def advance(self, once: bool = False) -> list[Answer]:
        """Steps for a moment, or only `once`, and gives the requests that have finished. There may be none."""
        steps = np.int32(1 if once else self._steps_at_once)
        self._state = self._advance(self._plan, self._model, self._state, self._is_busy(), steps)
        done = np.array(self._state.done)
        found = {slot: self._results(self._plan, self._record(), np.int32(slot)) for slot in self._busy if done[slot]}
        return [Answer(self._busy.pop(slot), row) for slot, row in jax.device_get(found).items()]

    def agreed(self, slot: int) -> list[int]:
        """The tokens that start each of a search's live beams and best finished sequences, and so its every result."""
        state = self._state
        start = np.array(state.prefix_length)[slot]
        live = np.array(state.sums)[slot] > -np.inf
        rows = np.array(state.history)[slot, live, start : start + np.array(state.step)[slot]].tolist()
        if (np.array(state.finished.reason)[slot] != EMPTY).any():
            found = jax.device_get(self._results(self._plan, self._record(), np.int32(slot)))
            ended = zip(found.tokens, found.lengths, strict=True)
            rows += [tokens[:length].tolist() for tokens, length in ended if length]
        return [column[0] for column in itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*rows, strict=False))]
