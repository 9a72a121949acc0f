"""Decides which of one replica's lanes steps next, and keeps its slots filled from the requests that wait."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...decoding.plan import Plan
from . import programs
from .lane import Lane, Ready, Ticket
from .memory import Budget
from .prefill import Prefiller
from .requests import Request
from .shapes import Shape, coarse, groups, slots_for, staged_for

# A lane that has grown beyond this many times its first steps takes no more requests, which would waste its room.
_MOST_GROWTH = 4
_LONG_SEARCH = 1024


class _Sizes(NamedTuple):
    """A lane's slots, how many inputs are prefilled at once for it, and whether memory allows a second such lane."""

    slots: int
    staged: int
    may_double: bool


@dataclasses.dataclass
class _Queue:
    """The requests of one shape that have no slot yet. Those that are `ready` are prefilled, and come first."""

    shape: Shape
    ready: collections.deque[Ready] = dataclasses.field(default_factory=collections.deque)
    waiting: collections.deque[Ticket] = dataclasses.field(default_factory=collections.deque)
    wanted_slots: int = 0
    sizes: _Sizes | None = None
    lanes: list[Lane] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ready) + len(self.waiting)

    @property
    def oldest(self) -> float:
        """The number of the first request in line."""
        return self.ready[0].ticket.number if self.ready else self.waiting[0].number if self.waiting else math.inf


class Scheduler:
    """First come, first served: the lane that has or would take the oldest request steps next.

    Args:
        most_slots: The caller's limit for a lane.
        stepwise: As for `Lane`.
    """

    def __init__(self, prefiller: Prefiller, plan: Plan, most_slots: int | None, stepwise: bool = False) -> None:
        self._stepwise = stepwise
        self._prefiller = prefiller
        self._replica = prefiller.replica
        self._plan = plan
        self._most_slots = most_slots
        self._numbers = itertools.count()
        self._queues: dict[Shape, _Queue] = {}
        self._lanes: list[Lane] = []
        self.largest_lane_bytes = 0

    def submit(self, requests: Sequence[Request]) -> None:
        """Adds requests, in the order that suits them among themselves."""
        spec = self._replica.spec
        for shape, group in groups(spec, self._plan, requests):
            # Neighbours in the first order share the most tokens. In the second, the last to finish are quick.
            group.sort(key=lambda request: request.prefix if spec.resumes else [-request.length])
            self._enqueue(shape, [Ticket(next(self._numbers), request) for request in group])

    def next_lane(self, stepping: Sequence[Lane]) -> Lane | None:
        """A lane that is not among those `stepping`, with its slots filled. None if there is no work for another."""
        self._drop_spent(stepping)
        ranks: list[tuple[float, Lane | _Queue]] = [(lane.oldest, lane) for lane in self._lanes if lane not in stepping]
        for queue in self._queues.values():
            resting = [lane for lane in queue.lanes if lane not in stepping]
            if queue and (resting or self._wants_another_lane(queue)):
                ranks.append((queue.oldest, resting[0] if resting else queue))
        if not ranks:
            return None
        _, chosen = min(ranks, key=lambda rank: rank[0])
        lane = self._open(chosen) if isinstance(chosen, _Queue) else chosen
        if lane.is_outgrown:
            self._grow(lane)
        for queue in self._queues.values():
            while lane in queue.lanes and queue and lane.busy < lane.slots:
                lane.admit(self._take(queue, lane.slots - lane.busy))
        self.largest_lane_bytes = max(self.largest_lane_bytes, lane.size)
        return lane

    def _enqueue(self, shape: Shape, tickets: Sequence[Ticket]) -> None:
        queue = self._queues.setdefault(shape, _Queue(shape))
        queue.waiting.extend(tickets)
        wanted = slots_for(shape, self._plan, len(queue), self._most_slots)
        if wanted > queue.wanted_slots:
            # Its smaller lanes finish what they have.
            queue.wanted_slots = wanted
            queue.sizes = None
            queue.lanes = []

    def _drop_spent(self, stepping: Sequence[Lane]) -> None:
        self._queues = {
            shape: queue
            for shape, queue in self._queues.items()
            if queue or any(lane in stepping or lane.busy for lane in queue.lanes)
        }
        wanted = [*stepping, *(lane for queue in self._queues.values() if queue for lane in queue.lanes)]
        self._lanes = [lane for lane in self._lanes if lane.busy or lane in wanted]
        for queue in self._queues.values():
            queue.lanes = [lane for lane in queue.lanes if lane in self._lanes]

    def _wants_another_lane(self, queue: _Queue) -> bool:
        if not queue.lanes or queue.sizes is None:
            return True
        return queue.sizes.may_double and 2 * len(queue) >= queue.sizes.slots

    def _slot_bytes(self, budget: Budget, queue: _Queue, steps: int) -> int:
        """What each slot of a queue's lane needs with room for `steps`. Raises if not even one fits."""
        shape = queue.shape.with_steps(steps)
        # Checked before tracing too, since absurd sizes cannot be traced.
        budget.require(shape, budget.slot_bytes(shape))
        slots = queue.wanted_slots
        rows = staged_for(shape, slots)
        sample = [ticket.request for ticket in itertools.islice(queue.waiting, rows)]
        staged = self._prefiller.outline(shape, rows, sample or [queue.ready[0].ticket.request])
        plan = self._plan.replace(steps=steps)
        mesh = self._replica.mesh
        state = programs.start.eval_shape(plan, self._replica.model, staged, np.int32(0), mesh=mesh, count=slots)
        needed = budget.slot_bytes(shape, state, slots)
        budget.require(shape, needed)
        return needed

    def _sizes(self, queue: _Queue) -> _Sizes:
        budget = Budget.of(self._replica, self._plan)
        certain = max((ticket.request.fewest_steps for ticket in queue.waiting), default=0)
        if queue.shape.grows and certain > _LONG_SEARCH:
            # It is refused now, and not once it has filled the memory.
            self._slot_bytes(budget, queue, coarse(certain))
        needed = self._slot_bytes(budget, queue, queue.shape.capacity.steps)
        slots = queue.wanted_slots
        staged = staged_for(queue.shape, slots)
        asked = self._most_slots is not None
        slots = budget.fitted(slots, needed, asked)
        return _Sizes(slots, min(staged, slots), budget.fitted(2 * slots, needed, asked) == 2 * slots)

    def _open(self, queue: _Queue) -> Lane:
        queue.sizes = queue.sizes or self._sizes(queue)
        [first] = self._take(queue, 1)
        lane = Lane(self._replica, self._plan, queue.shape, queue.sizes.slots, first, self._stepwise)
        queue.lanes.append(lane)
        self._lanes.append(lane)
        return lane

    def _take(self, queue: _Queue, most: int) -> list[Ready]:
        """The next requests in line, as far as they were staged together."""
        assert queue.sizes is not None
        if not queue.ready:
            rows = queue.sizes.staged
            tickets = [queue.waiting.popleft() for _ in range(min(rows, len(queue.waiting)))]
            staged = self._prefiller.stage(queue.shape, rows, [ticket.request for ticket in tickets])
            queue.ready.extend(Ready(ticket, staged, np.int32(row)) for row, ticket in enumerate(tickets))
        return [queue.ready.popleft() for _ in range(min(most, len(queue.ready)))]

    def _grow(self, lane: Lane) -> None:
        """Gives a lane more steps. Searches that no longer fit in memory start again later, with room for as many."""
        shape = lane.shape.grown()
        queue = next((queue for queue in self._queues.values() if lane in queue.lanes), None)
        most_growth = _MOST_GROWTH if shape.is_coarse else 1
        stays_open = bool(queue) and shape.capacity.steps <= most_growth * queue.shape.capacity.steps
        if queue is not None and not stays_open:
            queue.lanes.remove(lane)
        slots = lane.slots if stays_open else min(lane.slots, slots_for(shape, self._plan, lane.busy, lane.slots))
        budget = Budget.of(self._replica, self._plan)
        needed = budget.slot_bytes(shape, lane.outline(shape, slots), slots)
        budget.require(shape, needed)
        # Starting again wastes work, so searches that are under way may use all the memory that is safe.
        asked = self._most_slots is not None
        slots = max(budget.fitted(slots, needed, asked), min(lane.busy, budget.fitted(slots, needed, True)))
        if evicted := lane.resize(shape, min(slots, lane.slots)):
            self._enqueue(shape, evicted)
