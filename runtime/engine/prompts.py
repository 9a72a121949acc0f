"""Keeps the caches of recent prompts, so that tokens which another prompt starts with are not computed again."""

import dataclasses
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ...layers.sharding import bytes_per_device
from .devices import Replica

# Fewer shared tokens cost less to compute than to copy.
FEWEST_SHARED = 16
# A chat template may rewrite this many of a prompt's last tokens once its reply follows.
_REWRITTEN = 16
_MOST_ENTRIES = 32
_lock = threading.Lock()


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens two prompts have in common at their starts."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def _opening(prompt: np.ndarray) -> bytes:
    return prompt[:FEWEST_SHARED].tobytes()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Entry:
    """A cache whose rows hold `prompts`. `call` made it, and `setting` is all else that its values depend on."""

    cache: Any
    prompts: Sequence[np.ndarray]
    openings: frozenset[bytes]
    size: int
    call: object
    setting: Hashable

    def reusable(self, row: int, prompt: np.ndarray, call: object) -> int:
        """How many of a prompt's tokens a row can give. A later call gets them only to continue that row."""
        own = self.prompts[row]
        shared = shared_length(own, prompt)
        continues = len(prompt) > len(own) and shared >= len(own) - _REWRITTEN
        return shared if shared >= FEWEST_SHARED and (call is self.call or continues) else 0


class Match(NamedTuple):
    """A kept cache, and for each of some prompts, a row of it that starts with the prompt's first `shared` tokens."""

    cache: Any
    rows: np.ndarray
    shared: np.ndarray


class _Weights:
    """Recognises a model's weights, without keeping them alive. A NumPy array can change, so none is recognised."""

    def __init__(self, replica: Replica) -> None:
        self._skeleton = replica.origin.skeleton
        self._arrays = [weakref.ref(one) if isinstance(one, jax.Array) else None for one in replica.origin.arrays]

    def are_those_of(self, replica: Replica) -> bool:
        if self._skeleton != replica.origin.skeleton:
            return False
        return all(own and own() is array for own, array in zip(self._arrays, replica.origin.arrays, strict=True))


class KeptPrompts:
    """The most recent prompts' caches, up to `most_bytes`. A call can always reuse its own latest one."""

    def __init__(self, most_bytes: int = 0) -> None:
        self.most_bytes = most_bytes
        self._entries: list[_Entry] = []
        self._weights: _Weights | None = None

    @property
    def size(self) -> int:
        """The bytes that are kept."""
        return sum(entry.size for entry in self._entries)

    def setting_of(self, replica: Replica) -> Hashable:
        """What `find` and `keep` take to tell caches apart. Those of other weights are dropped."""
        with _lock:
            if self._weights is None or not self._weights.are_those_of(replica):
                self._weights = _Weights(replica)
                self._entries = []
            return self._weights, replica.mesh, jax.default_matmul_precision.value

    def find(self, prompts: Sequence[np.ndarray], call: object, setting: Hashable) -> Match | None:
        """The one kept cache that saves these prompts the most tokens."""
        openings = set(map(_opening, prompts))
        best = None
        for entry in reversed(self._entries):
            if entry.openings.isdisjoint(openings) or entry.setting != setting:
                continue
            rows = range(len(entry.prompts))
            shared = np.array([[entry.reusable(row, prompt, call) for row in rows] for prompt in prompts], np.int32)
            match = Match(entry.cache, shared.argmax(axis=1).astype(np.int32), shared.max(axis=1))
            if match.shared.sum() > (0 if best is None else best.shared.sum()):
                best = match
        return best

    def keep(self, cache: Any, prompts: Sequence[np.ndarray], call: object, setting: Hashable) -> None:
        """Adds a cache, which replaces those whose every prompt it holds too."""
        new = _Entry(
            cache=cache,
            prompts=prompts,
            openings=frozenset(map(_opening, prompts)),
            size=bytes_per_device(cache, None),
            call=call,
            setting=setting,
        )

        def is_covered(entry: _Entry) -> bool:
            if entry.setting != setting or entry.openings.isdisjoint(new.openings):
                return False
            return all(any(shared_length(old, one) == len(old) for one in prompts) for old in entry.prompts)

        with _lock:
            self._entries = [*(entry for entry in self._entries if not is_covered(entry)), new][-_MOST_ENTRIES:]
        self.trim(spared=1)

    def trim(self, spared: int = 0) -> None:
        """Drops the oldest caches until the rest are within the bound, or only `spared` are left."""
        with _lock:
            while len(self._entries) > spared and self.size > self.most_bytes:
                self._entries = self._entries[1:]
