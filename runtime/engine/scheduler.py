"""Decodes any number of requests in fixed slots, refilling each slot as its row finishes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent import futures

import jax

from ...decoding.hypotheses import Hypotheses
from ...decoding.plan import Plan
from .devices import Replica
from .prefill import prefilled
from .shapes import Request, groups
from .slots import Slots

# How many requests are read ahead and sorted by length.
LOOK_AHEAD = 4096
Finished = Iterator[tuple[int, Hypotheses]]


def _streams(replica: Replica, plan: Plan, requests: list[Request], slots: int | None, lanes: int) -> Iterator[Slots]:
    """Further slots whenever they are asked for and requests are waiting. Those of one group share its queue."""
    for shape, group in groups(replica.model.config.decoder, plan, requests, slots, lanes):
        waiting, running = prefilled(replica, plan.steps, shape, group), None
        for first in waiting:
            yield (running := Slots(replica, plan, shape.slots, first, waiting, running))


def _run(lanes: Sequence[Iterator[Slots]]) -> Finished:
    """Keeps one set of slots running in each lane. XLA overlaps programs only when different threads launch them."""
    running = {}
    with futures.ThreadPoolExecutor(len(lanes)) as pool:

        def launch(lane: Iterator[Slots], stream: Slots | None) -> None:
            while stream is not None and not stream.refill():
                stream = next(lane, None)
            if stream is not None:
                running[pool.submit(stream.advance)] = lane, stream

        for lane in lanes:
            launch(lane, next(lane, None))
        while running:
            for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                finished = future.result()
                launch(*running.pop(future))
                yield from finished


def decode(replicas: Sequence[Replica], plan: Plan, requests: Iterable[Request], slots: int | None) -> Finished:
    """Each request's index and its row of hypotheses, as they finish."""
    if slots is not None and (not isinstance(slots, int) or slots < 1):
        raise ValueError(f"slots must be an integer of at least 1, got {slots!r}")
    # A step's small operations use one CPU core, so a second stream fills the gaps.
    lanes = 2 if slots is None and jax.default_backend() == "cpu" and replicas[0].mesh is None else 1
    requests = iter(requests)
    while window := sorted(itertools.islice(requests, LOOK_AHEAD), key=lambda request: -request.length):
        # Dealt in turn, so the shares are alike, and the same on every call.
        shares = [window[index :: len(replicas)] for index in range(len(replicas))]
        yield from _run(
            [_streams(one, plan, share, slots, lanes) for one, share in zip(replicas, shares, strict=True)] * lanes
        )
