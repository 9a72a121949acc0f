"""Scores any number of continuations in a few array shapes, prefilling each input once."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import NamedTuple

import numpy as np

from ...decoding.forced import forced_log_probs
from ...decoding.model import Capacity
from ...decoding.prefixes import pad_prefixes
from .devices import Replica
from .prefill import Prefiller
from .prompts import FEWEST_SHARED, KeptPrompts
from .requests import Request
from .shapes import Shape, bias_shape_of, bucket, close_capacity

# The most continuations, and about the most tokens, that are in a cache at once.
_ROWS = 32
_TOKENS = 4096
# Prefill computes the padding too, so it is given only a few rows.
_INPUTS = 8


class Task(NamedTuple):
    """A request, the continuations to score after its prefix, and their places among all those of its input."""

    request: Request
    continuations: list[list[int]]
    ranks: list[int]

    @property
    def longest(self) -> int:
        return max(map(len, self.continuations))


class _Sizes(NamedTuple):
    """Tasks that agree in these share a program. It scores `together` continuations of each at once."""

    source: int
    prompt: int
    steps: int
    together: int


class _Batch(NamedTuple):
    shape: Shape
    rows: int
    together: int
    tasks: list[Task]


def _sizes(task: Task) -> _Sizes:
    capacity = close_capacity(task.request, bucket(task.longest, 8), narrowest_source=32)
    count = min(bucket(len(task.continuations)), _ROWS, max(1, _TOKENS // capacity.steps))
    return _Sizes(capacity.source, capacity.prompt, capacity.steps, count)


def _order(task: Task) -> tuple[_Sizes, list[int], int]:
    """Prompts that start alike stand together, and then like continuations, since a batch waits for its longest."""
    opening = task.request.prefix[:FEWEST_SHARED]
    may_share = task.request.source is None and len(opening) == FEWEST_SHARED
    return _sizes(task), opening if may_share else [], task.longest


def _batches(tasks: Sequence[Task]) -> Iterator[_Batch]:
    for sizes, alike in itertools.groupby(sorted(tasks, key=_order), _sizes):
        group = list(alike)
        tokens = sizes.source + sizes.prompt + sizes.together * sizes.steps
        size = max(1, min(_ROWS // sizes.together, _TOKENS // tokens, bucket(len(group)), _INPUTS))
        capacity = Capacity(source=sizes.source, prompt=sizes.prompt, steps=sizes.steps)
        biases = bias_shape_of([task.request for task in group], capacity)
        shape = Shape(capacity=capacity, bias_shape=biases)
        for start in range(0, len(group), size):
            yield _Batch(shape, size, sizes.together, group[start : start + size])


def _score_batch(prefiller: Prefiller, batch: _Batch) -> list[tuple[Task, list[list[float]]]]:
    staged = prefiller.stage(batch.shape, batch.rows, [task.request for task in batch.tasks])
    steps = batch.shape.capacity.steps
    wanted = [task.continuations for task in batch.tasks]
    longest_first = [np.argsort([-len(row) for row in rows], kind="stable").tolist() for rows in wanted]
    found: list[list[list[float]]] = [[[] for _ in rows] for rows in wanted]
    for start in range(0, max(map(len, wanted)), batch.together):
        ranks = {
            (row, column): rank
            for row, order in enumerate(longest_first)
            for column, rank in enumerate(order[start : start + batch.together])
        }
        grid = itertools.product(range(batch.rows), range(batch.together))
        tokens, counts = pad_prefixes([wanted[at[0]][ranks[at]] if at in ranks else [] for at in grid], width=steps)
        tokens = tokens.reshape(-1, batch.together, steps)
        counts = counts.reshape(-1, batch.together)
        scored = forced_log_probs(
            prefiller.replica.model, staged.cache, staged.prefix, staged.lengths, tokens, counts, staged.room
        )
        scored = np.asarray(scored)
        for (row, column), rank in ranks.items():
            found[row][rank] = scored[row, column, : counts[row, column]].tolist()
    return list(zip(batch.tasks, found, strict=True))


def log_probs(
    replicas: Sequence[Replica], tasks: Sequence[Task], kept: KeptPrompts
) -> Iterator[tuple[Task, list[list[float]]]]:
    """Each task, with the log-probs of its continuations' tokens."""
    batches = _batches(tasks)
    prefillers = [Prefiller(replica, kept) for replica in replicas]
    with contextlib.ExitStack() as stack:
        stack.callback(kept.trim)
        pool = stack.enter_context(futures.ThreadPoolExecutor(len(replicas)))
        # JAX's context managers do not reach other threads.
        each = pool.map if len(replicas) > 1 else map
        while turn := list(itertools.islice(batches, len(replicas))):
            yield from itertools.chain.from_iterable(each(_score_batch, prefillers, turn))
