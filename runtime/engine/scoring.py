"""Scores any number of continuations in a few array shapes, prefilling each input once."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent import futures

import numpy as np

from ...decoding.forced import forced_log_probs
from ...decoding.prefixes import pad_prefixes
from ...layers.models.whole import decoder_of
from .devices import Replica
from .prefill import stage
from .shapes import Request, Shape, bucket

# The most continuations, and about the most tokens, that are in a cache at once.
_ROWS, _TOKENS = 32, 4096


def _sizes(request: Request, continuations: Sequence[list[int]]) -> tuple[int, int, int, int]:
    """The source's and the prompt's width, the steps, and how many continuations go together."""
    prompt, steps = len(request.prefix) - 1, bucket(max(map(len, continuations)), 8)
    source = 0 if request.source is None else bucket(len(request.source), 32)
    return (
        source,
        prompt and bucket(prompt, 32),
        steps,
        min(bucket(len(continuations)), _ROWS, max(1, _TOKENS // steps)),
    )


def log_probs(
    replicas: Sequence[Replica], requests: Sequence[Request], continuations: Sequence[Sequence[list[int]]]
) -> Iterator[tuple[int, list[list[float]]]]:
    """Each request's index, and the log-probs of its continuations' tokens."""

    def run(replica: Replica, batch: tuple[Shape, list[Request], int, int]) -> list[tuple[int, list[list[float]]]]:
        shape, some, count, steps = batch
        found = _score_batch(replica, shape, some, [continuations[one.index] for one in some], count, steps)
        return list(zip((request.index for request in some), found, strict=True))

    batches = _batches(requests, continuations)
    with futures.ThreadPoolExecutor(len(replicas)) as pool:
        # JAX's context managers do not reach other threads.
        each = pool.map if len(replicas) > 1 else map
        while turn := list(itertools.islice(batches, len(replicas))):
            yield from itertools.chain.from_iterable(each(run, replicas, turn))


def _batches(
    requests: Sequence[Request], continuations: Sequence[Sequence[list[int]]]
) -> Iterator[tuple[Shape, list[Request], int, int]]:
    sizes = {request.index: _sizes(request, continuations[request.index]) for request in requests}
    # Neighbours in this order have continuations of like lengths, and a batch takes as long as its longest.
    requests = sorted(requests, key=lambda one: (sizes[one.index], max(map(len, continuations[one.index]))))
    for (source, prompt, steps, count), alike in itertools.groupby(requests, lambda request: sizes[request.index]):
        group = list(alike)
        # Prefill computes the padding too, so it is given only a few rows.
        batch = max(1, min(_ROWS // count, _TOKENS // (source + prompt + count * steps), bucket(len(group)), 8))
        shape = Shape(slots=batch, staged=batch, source=source, prompt=prompt, many=False)
        for start in range(0, len(group), batch):
            yield shape, group[start : start + batch], count, steps


def _score_batch(
    replica: Replica,
    shape: Shape,
    requests: Sequence[Request],
    wanted: list[Sequence[list[int]]],
    count: int,
    steps: int,
) -> list[list[list[float]]]:
    cache, prefix, lengths, _, room = stage(replica, steps, shape, requests)
    orders = [sorted(range(len(rows)), key=lambda rank, rows=rows: -len(rows[rank])) for rows in wanted]
    found: list[list[list[float]]] = [[[] for _ in rows] for rows in wanted]
    for start in range(0, max(map(len, wanted)), count):
        places = {
            (row, at): rank for row, order in enumerate(orders) for at, rank in enumerate(order[start : start + count])
        }
        grid = itertools.product(range(shape.staged), range(count))
        tokens, counts = pad_prefixes([wanted[p[0]][places[p]] if p in places else [] for p in grid], width=steps)
        tokens, counts = tokens.reshape(-1, count, steps), counts.reshape(-1, count)
        scored = np.asarray(forced_log_probs(decoder_of(replica.model), cache, prefix, lengths, tokens, counts, room))
        for place, rank in places.items():
            found[place[0]][rank] = scored[place][: counts[place]].tolist()
    return found
