"""How the processes of `jax.distributed` meet."""

import json
import os
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

# Pieces of one size, so that no message compiles a new program.
_PIECE = 1 << 18
_FLOATS = "@floats"
# Only their type tells these from ids.
_SAMPLES = "@int16"


def _as_json(value: Any) -> Any:
    """Ids become lists, and paths texts. Floats come back as arrays, by which features are told from ids."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    array = np.asarray(value)
    if array.dtype == np.int16:
        return {_SAMPLES: array.tolist()}
    return array.tolist() if array.dtype.kind in "iub" else {_FLOATS: array.astype(np.float32).tolist()}


def _from_json(fields: dict[str, Any]) -> Any:
    if _SAMPLES in fields:
        return np.array(fields[_SAMPLES], np.int16)
    return np.array(fields[_FLOATS], np.float32) if _FLOATS in fields else fields


def from_all(value: Any) -> list[Any]:
    """Each process's value, which is JSON with arrays, in process order. All of them must call this."""
    if jax.process_count() == 1:
        return [value]
    data = json.dumps(value, default=_as_json).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    pieces = np.frombuffer(data.ljust(longest + -longest % _PIECE), np.uint8).reshape(-1, _PIECE)
    rows = np.hstack([multihost_utils.process_allgather(piece) for piece in pieces])
    return [json.loads(row.tobytes(), object_hook=_from_json) for row in rows]


def whole_set(examples: list[Any]) -> tuple[list[Any], range]:
    """All the processes' examples, and the indices of those that this one decodes.

    If every process was given the same examples, they are dealt out. Otherwise each keeps its own.
    """
    if jax.process_count() == 1:
        return examples, range(len(examples))
    shards = from_all(examples)
    process = jax.process_index()
    if len({json.dumps(shard, default=_as_json) for shard in shards}) == 1:
        return examples, range(process, len(examples), len(shards))
    start = sum(map(len, shards[:process]))
    return [example for shard in shards for example in shard], range(start, start + len(examples))
