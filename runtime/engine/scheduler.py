"""Decodes any number of requests in fixed slots, refilling each slot as its search finishes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent import futures

from ...decoding.plan import Plan
from ...layers.kernels import platform
from .devices import Replica
from .lane import Answer, Lane
from .memory import fitted
from .prefill import prefilled
from .requests import Request
from .shapes import groups

# How many requests are read ahead and sorted by length.
LOOK_AHEAD = 4096


def lanes_for(replica: Replica, plan: Plan, requests: list[Request], slots: int | None, threads: int) -> Iterator[Lane]:
    """A further lane whenever one is asked for and requests are waiting. Those of one group share its queue."""
    for shape, group in groups(plan, requests, slots, threads):
        shape = fitted(replica, plan, shape, group, may_shrink=slots is None)
        waiting = prefilled(replica, shape, group)
        lane = None
        for first in waiting:
            lane = Lane(replica, plan, shape.slots, first, waiting, partner=lane)
            yield lane


def _run(supplies: Sequence[Iterator[Lane]], threads: int) -> Iterator[Answer]:
    """Keeps `threads` lanes of each supply running. XLA overlaps programs only when different threads launch them."""
    running = {}
    with futures.ThreadPoolExecutor(len(supplies) * threads) as pool:

        def launch(supply: Iterator[Lane], lane: Lane | None) -> None:
            while lane is not None and not lane.refill():
                lane = next(supply, None)
            if lane is not None:
                running[pool.submit(lane.advance)] = supply, lane

        for _ in range(threads):
            for supply in supplies:
                launch(supply, next(supply, None))
        while running:
            for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                answers = future.result()
                launch(*running.pop(future))
                yield from answers


def decode(replicas: Sequence[Replica], plan: Plan, requests: Iterable[Request], slots: int | None) -> Iterator[Answer]:
    """Each request's answer, as they finish."""
    if slots is not None and (not isinstance(slots, int) or slots < 1):
        raise ValueError(f"slots must be an integer of at least 1, got {slots!r}")
    threads = platform.current().lanes if slots is None and replicas[0].mesh is None else 1
    requests = iter(requests)
    while ahead := sorted(itertools.islice(requests, LOOK_AHEAD), key=lambda request: -request.length):
        # Dealt in turn, so the shares are alike, and the same on every call.
        shares = [ahead[index :: len(replicas)] for index in range(len(replicas))]
        pairs = zip(replicas, shares, strict=True)
        yield from _run([lanes_for(replica, plan, share, slots, threads) for replica, share in pairs], threads)
