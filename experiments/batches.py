"""An endless, repeatable stream of packed batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Example(NamedTuple):
    source: list[int]
    target: list[int]


class _Packed(NamedTuple):
    """Rows of sequences laid end to end. `segment_ids` numbers each row's from 1, and is 0 over padding."""

    ids: np.ndarray
    segment_ids: np.ndarray


def _pack(rows: list[list[list[int]]], width: int) -> _Packed:
    ids = np.zeros((len(rows), width), np.int32)
    segment_ids = np.zeros_like(ids)
    for index, row in enumerate(rows):
        start = 0
        for segment, tokens in enumerate(row, 1):
            end = start + len(tokens)
            ids[index, start:end] = tokens
            segment_ids[index, start:end] = segment
            start = end
    return _Packed(ids, segment_ids)


def _arrays(rows: list[list[Example]], width: int) -> dict[str, np.ndarray]:
    sources = _pack([[example.source for example in row] for row in rows], width)
    targets = _pack([[example.target for example in row] for row in rows], width)
    return {
        "source_ids": sources.ids,
        "source_segment_ids": sources.segment_ids,
        "target_ids": targets.ids,
        "segment_ids": targets.segment_ids,
    }


def batches(examples: Sequence[Example], rows: int, width: int, seed: int) -> Iterator[dict[str, np.ndarray]]:
    """The arguments of `decodax.teacher_forced_loss`. Each example goes into the first row with room for it."""
    sizes = np.array([(len(example.source), len(example.target)) for example in examples])
    if sizes.max() > width:
        longest = sizes.max(axis=1).argmax() + 1
        raise ValueError(f"training example {longest} has {sizes.max()} tokens; raise width={width} with --set")
    random = np.random.default_rng(seed)
    packed = [[] for _ in range(rows)]
    used = np.zeros((rows, 2), int)
    while True:
        for index in random.permutation(len(examples)):
            fits = (used + sizes[index] <= width).all(axis=1)
            if fits.any():
                row = fits.argmax()
            else:
                yield _arrays(packed, width)
                packed = [[] for _ in range(rows)]
                used = np.zeros_like(used)
                row = 0
            packed[row].append(examples[index])
            used[row] += sizes[index]
