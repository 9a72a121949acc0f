"""A lane: a fixed set of slots that step together on one thread, each decoding one input at a time."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ...decoding.hypotheses import EMPTY, Hypotheses
from ...decoding.plan import Plan
from ...decoding.state import SearchState
from ...layers.kernels import platform
from . import programs
from .devices import Replica
from .prefill import Staged
from .requests import Request
from .shapes import Shape


class Ticket(NamedTuple):
    """A request, and its place in the order of arrival."""

    number: int
    request: Request


class Ready(NamedTuple):
    """A request's ticket, and its row among some staged inputs."""

    ticket: Ticket
    staged: Staged
    row: np.int32


class Answer(NamedTuple):
    """A request and its row of hypotheses, on the host."""

    request: Request
    hypotheses: Hypotheses


def _steps_at_once(replica: Replica, rows: int) -> int:
    """How many steps take about half a second. Fewer than 16 rows cost as much, in reading the weights."""
    products = max(rows, 16) * sum(array.size for array in replica.model.arrays)
    return int(np.clip(platform.current().products_at_once // max(products, 1), 1, 256))


class Lane:
    """Decodes `first`, and whatever is admitted to its free slots.

    Only `advance` may run on another thread. All compiling is done on the caller's, where JAX's context managers hold.
    """

    def __init__(self, replica: Replica, plan: Plan, shape: Shape, slots: int, first: Ready) -> None:
        self._replica = replica
        self._mesh = replica.mesh
        placed = jax.device_put(plan, replica.mesh and NamedSharding(replica.mesh, PartitionSpec()))
        self._plan = placed.replace(steps=shape.capacity.steps)
        self._tickets = {0: first.ticket}
        state = programs.start(self._plan, replica.model, first.staged, first.row, mesh=self._mesh, count=slots)
        self._adopt(shape, slots, state)

    def _adopt(self, shape: Shape, slots: int, state: SearchState) -> None:
        self.shape = shape
        self.slots = slots
        self.size = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
        self.is_outgrown = False
        self._state = state
        self._steps_at_once = _steps_at_once(self._replica, slots * self._plan.strategy.num_rows)
        self._advance = programs.advance.compiled(*self._arguments(1), mesh=self._mesh)

    def _arguments(self, steps: int) -> tuple[Any, ...]:
        is_busy = np.array([slot in self._tickets for slot in range(self.slots)])
        return self._plan, self._replica.model, self._state, is_busy, np.int32(steps)

    @property
    def busy(self) -> int:
        """How many slots are in use."""
        return len(self._tickets)

    @property
    def has_free_slot(self) -> bool:
        return self.busy < self.slots

    @property
    def oldest(self) -> float:
        """The lowest number among its tickets."""
        return min((ticket.number for ticket in self._tickets.values()), default=math.inf)

    def admit(self, ready: Ready) -> None:
        """Starts a search in a free slot."""
        slot = next(slot for slot in range(self.slots) if slot not in self._tickets)
        self._state = programs.refill(self._plan, self._state, np.int32(slot), ready.staged, ready.row, mesh=self._mesh)
        self._tickets[slot] = ready.ticket

    def advance(self, once: bool = False) -> None:
        """Steps for a moment, or only `once`, or until a search is done or needs more room."""
        self._state = self._advance(*self._arguments(1 if once else self._steps_at_once))
        self._state.done.block_until_ready()

    def collect(self) -> list[Answer]:
        """Frees the slots whose searches are done, and gives their answers."""
        done = np.array(self._state.done)
        finished = [slot for slot in self._tickets if done[slot]]
        progress = self._state.replace(step=np.array(self._state.step), limit=np.array(self._state.limit))
        self.is_outgrown = bool((programs.is_outgrown(self._plan, progress) & ~done).any())
        pairs = zip(finished, self._results(finished), strict=True)
        return [Answer(self._tickets.pop(slot).request, found) for slot, found in pairs]

    def _results(self, slots: list[int]) -> list[Hypotheses]:
        """Each slot is cut out on the host, so that lanes of any size share a program."""
        if not slots:
            return []
        record = jax.device_get(self._state.replace(cache=None, processor_state=None, history=None))
        plan = jax.device_get(self._plan)
        return jax.device_get([programs.results(plan, programs.rows_of(record, np.array([slot]))) for slot in slots])

    def outline(self, shape: Shape, slots: int) -> SearchState:
        """The shapes of the state that `resize` would make."""
        plan = self._plan.replace(steps=shape.capacity.steps)
        return programs.resize.eval_shape(plan, self._state, np.zeros(slots, np.int32), mesh=self._mesh)

    def resize(self, shape: Shape, slots: int) -> list[Ticket]:
        """Takes on more steps. It keeps the searches that are furthest along, and gives up those that have no slot."""
        steps = np.array(self._state.step)
        furthest = sorted(self._tickets, key=lambda slot: -steps[slot])
        kept = furthest[:slots]
        evicted = sorted(self._tickets[slot] for slot in furthest[slots:])
        self._tickets = {new: self._tickets[old] for new, old in enumerate(kept)}
        self._plan = self._plan.replace(steps=shape.capacity.steps)
        order = np.resize(np.array(kept, np.int32), slots)
        self._adopt(shape, slots, programs.resize(self._plan, self._state, order, mesh=self._mesh))
        return evicted

    def agreed(self, slot: int) -> list[int]:
        """The tokens that start each of a search's live beams and best finished sequences, and so its every result."""
        state = self._state
        start = np.array(state.prefix_length)[slot]
        live = np.array(state.sums)[slot] > -np.inf
        rows = np.array(state.history)[slot, live, start : start + np.array(state.step)[slot]].tolist()
        if (np.array(state.finished.reason)[slot] != EMPTY).any():
            [found] = self._results([slot])
            ended = zip(found.tokens, found.lengths, strict=True)
            rows += [tokens[:length].tolist() for tokens, length in ended if length]
        return [column[0] for column in itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*rows, strict=False))]
