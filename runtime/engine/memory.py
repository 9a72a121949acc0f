"""How many searches fit in a device's memory."""

import contextlib
import os
import pathlib
import resource
from collections.abc import Sequence

import jax
import numpy as np

from ...decoding.plan import Plan
from . import prefill, programs
from .devices import Replica
from .requests import Request
from .shapes import Shape


def device_memory() -> int:
    """In bytes. On the CPU, the machine's, or less if a container or `ulimit` caps it."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(pathlib.Path("/sys/fs/cgroup", name).read_text()))
    return min(limit for limit in limits if limit > 0)


def _require(needed: int, memory: int, plan: Plan, shape: Shape) -> None:
    if needed > memory:
        width = "num_beams" if plan.strategy.reorders else "num_return_sequences"
        raise ValueError(
            f"{plan.strategy.num_rows} sequences of up to {plan.steps} tokens after "
            f"{shape.capacity.source + shape.capacity.prompt} need {needed / 1e9:.0f} GB, and the device has "
            f"{memory / 1e9:.0f} GB; lower max_new_tokens or {width}"
        )


def fitted(replica: Replica, plan: Plan, shape: Shape, requests: Sequence[Request], may_shrink: bool) -> Shape:
    """The shape, with fewer slots if that is allowed and they would crowd the memory. Raises if not even one fits."""
    memory = device_memory()
    # A step's scores, and the moves of all the steps. Checked first, since absurd sizes cannot even be traced.
    working = plan.strategy.num_rows * (16 * replica.spec.vocab_size + 64 * plan.steps)
    _require(working, memory, plan, shape)
    staged = prefill.outline(replica, shape, requests)
    state = programs.start.eval_shape(plan, replica.model, staged, np.int32(0), mesh=replica.mesh, count=shape.slots)
    needed = working + sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) // shape.slots
    _require(needed, memory, plan, shape)
    return shape.with_slots(min(shape.slots, max(1, memory // 8 // needed))) if may_shrink else shape
