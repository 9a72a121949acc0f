"""Decodes any number of requests in fixed slots, refilling each slot as its row finishes."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent import futures

import jax

from ..decoding.hypotheses import Hypotheses
from ..decoding.plan import Plan
from ..layers.models import Model, decoder_of
from .shapes import Request, groups
from .slots import Slots
from .staging import prefilled

# How many requests are read ahead and sorted by length.
LOOK_AHEAD = 4096


def _streams(model: Model, plan: Plan, requests: Iterator[Request], slots: int | None, lanes: int) -> Iterator[Slots]:
    """Further slots whenever they are asked for and requests are waiting. Those of one group share its queue."""
    decoder = decoder_of(model)
    while window := list(itertools.islice(requests, LOOK_AHEAD)):
        for shape, group in groups(decoder.config, plan, window, slots, lanes):
            waiting = prefilled(model, plan.steps, shape, group)
            for first in waiting:
                yield Slots(decoder, plan, shape.slots, first, waiting)


def decode(
    model: Model, plan: Plan, requests: Iterable[Request], slots: int | None
) -> Iterator[tuple[int, Hypotheses]]:
    """Each request's index and its row of hypotheses, as they finish."""
    # A step's small operations use one CPU core, so a second stream fills the gaps. XLA overlaps programs only when
    # different threads launch them.
    lanes = 2 if slots is None and jax.default_backend() == "cpu" else 1
    streams, running = _streams(model, plan, iter(requests), slots, lanes), {}
    with futures.ThreadPoolExecutor(lanes) as pool:

        def launch(stream: Slots) -> None:
            if stream.refill():
                running[pool.submit(stream.advance)] = stream

        while True:
            for stream in itertools.islice(streams, lanes - len(running)):
                launch(stream)
            if not running:
                return
            for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                finished = future.result()
                launch(running.pop(future))
                yield from finished
