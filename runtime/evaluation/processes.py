"""How the processes of `jax.distributed` meet."""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

# Pieces of one size, so that no message compiles a new program.
_PIECE = 1 << 18


def from_all(value: Any) -> list[Any]:
    """Each process's JSON value, in process order. All of them must call this."""
    if jax.process_count() == 1:
        return [value]
    data = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    pieces = np.frombuffer(data.ljust(longest + -longest % _PIECE), np.uint8).reshape(-1, _PIECE)
    return [json.loads(row.tobytes()) for row in np.hstack(list(map(multihost_utils.process_allgather, pieces)))]
