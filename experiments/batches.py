"""An endless, repeatable stream of packed batches."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

Example = tuple[list[int], list[int]]
_NAMES = (("source_ids", "source_segment_ids"), ("target_ids", "segment_ids"))


def _arrays(rows: list[list[Example]], width: int) -> dict[str, np.ndarray]:
    batch = {name: np.zeros((len(rows), width), np.int32) for names in _NAMES for name in names}
    for (index, row), (side, (ids, segments)) in itertools.product(enumerate(rows), enumerate(_NAMES)):
        lengths = [len(example[side]) for example in row]
        batch[ids][index, : sum(lengths)] = [token for example in row for token in example[side]]
        batch[segments][index, : sum(lengths)] = np.repeat(np.arange(1, len(row) + 1), lengths)
    return batch


def batches(examples: Sequence[Example], rows: int, width: int, seed: int) -> Iterator[dict[str, np.ndarray]]:
    """The arguments of `decodax.teacher_forced_loss`. Each example goes into the first row with room for it."""
    sizes = np.array([(len(source), len(target)) for source, target in examples])
    if sizes.max() > width:
        longest = sizes.max(axis=1).argmax() + 1
        raise ValueError(f"training example {longest} has {sizes.max()} tokens; raise width={width} with --set")
    random, packed, used = np.random.default_rng(seed), [[] for _ in range(rows)], np.zeros((rows, 2), int)
    while True:
        for index in random.permutation(len(examples)):
            fits = (used + sizes[index] <= width).all(axis=1)
            if not fits.any():
                yield _arrays(packed, width)
                packed, used = [[] for _ in range(rows)], np.zeros_like(used)
            packed[fits.argmax()].append(examples[index])
            used[fits.argmax()] += sizes[index]
