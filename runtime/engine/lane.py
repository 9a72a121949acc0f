"""A lane: a fixed set of slots that step together on one thread, each decoding one input at a time."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ...decoding.hypotheses import EMPTY, Hypotheses
from ...decoding.loop import stride_of
from ...decoding.plan import Plan
from ...decoding.state import SearchState
from ...layers.kernels import platform
from ...layers.sharding import bytes_per_device
from . import programs
from .devices import Replica
from .prefill import Staged
from .requests import Request
from .shapes import Shape

# Where a return to Python costs several steps, a lane goes on until one in so many of its slots can be filled again.
_REFILLS_FOR_A_LANE = 4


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

    Args:
        stepwise: It returns after each step, for a caller who follows the tokens.
    """

    def __init__(self, replica: Replica, plan: Plan, shape: Shape, slots: int, first: Ready, stepwise: bool) -> None:
        self._stepwise = stepwise
        self._stride = 1 if stepwise else stride_of(plan)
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
        self.size = bytes_per_device(state, None)
        self.is_outgrown = False
        self._state = state
        self._steps_at_once = _steps_at_once(self._replica, slots * self._plan.strategy.num_rows)
        self._advance = programs.advance.compiled(*self._arguments(), mesh=self._mesh, stride=self._stride)

    def _arguments(self) -> tuple[Any, ...]:
        is_busy = np.array([slot in self._tickets for slot in range(self.slots)])
        most_steps = 1 if self._stepwise else self._steps_at_once
        most_done = self.slots // _REFILLS_FOR_A_LANE if platform.current().far_from_host else 1
        most_done = max(1, min(most_done, self.busy))
        return self._plan, self._replica.model, self._state, is_busy, np.int32(most_steps), np.int32(most_done)

    @property
    def busy(self) -> int:
        """How many slots are in use."""
        return len(self._tickets)

    @property
    def oldest(self) -> float:
        """The lowest number among its tickets."""
        return min((ticket.number for ticket in self._tickets.values()), default=math.inf)

    def admit(self, readies: Sequence[Ready]) -> None:
        """Starts searches in free slots. They must have been staged together."""
        free = [slot for slot in range(self.slots) if slot not in self._tickets][: len(readies)]
        staged = readies[0].staged
        together = len(staged.lengths) if platform.current().far_from_host else 1
        spare = (0, -len(readies) % together)
        slots = np.pad(np.array(free, np.int32), spare, constant_values=self.slots).reshape(-1, together)
        rows = np.pad(np.array([ready.row for ready in readies]), spare).reshape(-1, together)
        for some_slots, some_rows in zip(slots, rows, strict=True):
            self._state = programs.refill(self._plan, self._state, some_slots, staged, some_rows, mesh=self._mesh)
        self._tickets |= {slot: ready.ticket for slot, ready in zip(free, readies, strict=True)}

    def advance(self) -> None:
        """Steps for a moment, or until enough searches are done, or one needs more room."""
        self._state = self._advance(*self._arguments())
        self._state.done.block_until_ready()

    def collect(self) -> list[Answer]:
        """Frees the slots whose searches are done, and gives their answers."""
        done, step, limit = jax.device_get((self._state.done, self._state.step, self._state.limit))
        finished = [slot for slot in self._tickets if done[slot]]
        progress = self._state.replace(step=step, limit=limit)
        self.is_outgrown = bool((programs.is_outgrown(self._plan, progress, self._stride) & ~done).any())
        pairs = zip(finished, self._results(finished), strict=True)
        return [Answer(self._tickets.pop(slot).request, found) for slot, found in pairs]

    def _results(self, slots: list[int]) -> list[Hypotheses]:
        if not slots:
            return []
        record = self._state.replace(cache=None, processor_state=None, history=None)
        if platform.current().far_from_host:
            found = jax.device_get(programs.results(self._plan, record))
            # Copies, or one answer would keep all the slots' arrays alive.
            return [jax.tree.map(lambda leaf, slot=slot: leaf[slot].copy(), found) for slot in slots]
        # Each slot is cut out on the host, so that lanes of any size share a program.
        plan, record = jax.device_get((self._plan, record))
        each = jax.device_get([programs.results(plan, programs.rows_of(record, np.array([slot]))) for slot in slots])
        return jax.tree.map(operator.itemgetter(0), each)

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
