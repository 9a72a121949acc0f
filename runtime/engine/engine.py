"""The one engine: it admits requests while others decode, and comes back to its caller about twice a second."""

import contextlib
import itertools
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from ...decoding.plan import Plan
from ...layers.kernels import platform
from .devices import Replica, outside_mesh
from .lane import Answer, Lane
from .memory import give_back_freed_pages
from .prefill import Prefiller
from .prompts import KeptPrompts
from .requests import Request
from .scheduler import Scheduler

# Smaller ones are better left mapped for the next call.
_LARGE_LANE_BYTES = 200 * 10**6


class Engine(contextlib.AbstractContextManager["Engine"]):
    """Decodes requests under one plan, on each copy of a model. Leaving its context waits for the steps under way.

    Args:
        slots: The most inputs that a copy decodes at once. None suits the device.
        kept: Prompts from earlier calls, to which this one's are added.
    """

    def __init__(self, replicas: Sequence[Replica], plan: Plan, slots: Any, kept: KeptPrompts) -> None:
        if slots is not None and (not isinstance(slots, int) or slots < 1):
            raise ValueError(f"slots must be an integer of at least 1, got {slots!r}")
        self._kept = kept
        self._schedulers = [Scheduler(Prefiller(replica, kept), plan, slots) for replica in replicas]
        self._threads = platform.current().lanes if slots is None and replicas[0].mesh is None else 1
        # XLA overlaps programs only when different threads launch them.
        self._pool = futures.ThreadPoolExecutor(len(replicas) * self._threads)
        self._stepping: dict[futures.Future[None], tuple[Scheduler, Lane]] = {}
        self._submitted = 0
        self.unanswered = 0

    def submit(self, requests: Sequence[Request]) -> None:
        """Adds requests, which start as soon as there are slots for them."""
        # Dealt in turn, so the shares are alike, and the same on every call.
        longest_first = sorted(requests, key=lambda request: -request.length)
        count = len(self._schedulers)
        for index, scheduler in enumerate(self._schedulers):
            scheduler.submit(longest_first[(index - self._submitted) % count :: count])
        self._submitted += len(requests)
        self.unanswered += len(requests)

    @outside_mesh
    def advance(self) -> list[Answer]:
        """Decodes for a moment, and gives the answers that are finished. There may be none."""
        for scheduler in self._schedulers:
            self._launch(scheduler)
        stopped = futures.wait(self._stepping, return_when=futures.FIRST_COMPLETED).done
        lanes = [self._stepping.pop(future)[1] for future in stopped]
        for future in stopped:
            future.result()
        answers = list(itertools.chain.from_iterable(lane.collect() for lane in lanes))
        self.unanswered -= len(answers)
        return answers

    def _launch(self, scheduler: Scheduler) -> None:
        stepping = [lane for owner, lane in self._stepping.values() if owner is scheduler]
        while len(stepping) < self._threads and (lane := scheduler.next_lane(stepping)) is not None:
            self._stepping[self._pool.submit(lane.advance)] = scheduler, lane
            stepping.append(lane)

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()
        self._kept.trim()
        was_large = any(scheduler.largest_lane_bytes > _LARGE_LANE_BYTES for scheduler in self._schedulers)
        self._stepping = {}
        self._schedulers = []
        if was_large:
            give_back_freed_pages()
