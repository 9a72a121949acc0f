"""How many searches fit in the memory that a device has free."""

import contextlib
import ctypes
import pathlib
import platform
import resource
from typing import Any, NamedTuple

import jax
import psutil

from ...decoding.plan import Plan
from ...layers.sharding import bytes_per_device
from .devices import Replica
from .shapes import Shape

# More slots than this much memory holds, or twice the weights, would hardly be faster.
_ENOUGH_BYTES = 10**9
# The other lanes, compiling and the caller need memory too.
_SHARE_OF_FREE = 1 / 3


def _free_on_host() -> int:
    used = psutil.Process().memory_info()
    free = [psutil.virtual_memory().available]
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", used.rss))):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            free.append(limit - taken)
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free.append(int(pathlib.Path("/sys/fs/cgroup", name).read_text()) - used.rss)
    return min(free)


def free_bytes(replica: Replica) -> int:
    """What is not in use, by the weights or by anything else. On the CPU, a container or `ulimit` may cap it."""
    placed = [array for array in replica.model.arrays if isinstance(array, jax.Array)]
    devices = placed[0].sharding.addressable_devices if placed else jax.local_devices()[:1]
    reports = [stats for device in devices if (stats := device.memory_stats())]
    if not reports:
        return _free_on_host()
    return min(stats["bytes_limit"] - stats["bytes_in_use"] for stats in reports)


def give_back_freed_pages() -> None:
    """glibc keeps the pages of freed arrays, yet finds few of them usable for the next ones, so the process swells."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Budget(NamedTuple):
    """The bytes on one device: those that are free, and those that are worth spending on a lane."""

    replica: Replica
    plan: Plan
    free: int
    enough: int

    @classmethod
    def of(cls, replica: Replica, plan: Plan) -> "Budget":
        weights = sum(array.nbytes for array in replica.model.arrays)
        return cls(replica, plan, free_bytes(replica), max(_ENOUGH_BYTES, 2 * weights))

    def slot_bytes(self, shape: Shape, state: Any = None, slots: int = 1) -> int:
        """What one slot needs of a state with `slots`: its arrays, a step's scores, and the moves of all the steps."""
        working = self.plan.strategy.num_rows * (16 * self.replica.spec.vocab_size + 64 * shape.capacity.steps)
        return working + bytes_per_device(state, self.replica.mesh) // slots

    def require(self, shape: Shape, needed: int) -> None:
        """Raises unless one search of this many bytes fits."""
        if needed > self.free:
            strategy = self.plan.strategy
            raise ValueError(
                f"{strategy.num_rows} sequences of up to {shape.capacity.steps} tokens after {shape.width} need "
                f"{needed / 1e9:.2g} GB, and the device has {max(self.free, 0) / 1e9:.2g} GB free; "
                f"lower max_new_tokens or {'num_beams' if strategy.reorders else 'num_return_sequences'}"
            )

    def fitted(self, slots: int, slot_bytes: int, asked: bool) -> int:
        """`slots`, or a lower power of two if they would crowd the memory. If the caller `asked`, they may use more."""
        share = int(self.free * _SHARE_OF_FREE)
        most = max(1, (share if asked else min(share, self.enough)) // slot_bytes)
        return slots if slots <= most else 1 << most.bit_length() - 1
