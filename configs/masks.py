"""Attention patterns as data. `layers/attention/masks.py` holds the predicate of each."""

import dataclasses
from collections.abc import Callable
from typing import Any

from .base import Config
from .serialization import register


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mask(Config):
    """Which keys a query sees. Combine masks with `&` and `|`.

    `lookback` and `lookahead` bound how far before and after its query a visible key can be (None: no bound).
    They size caches and let attention skip tiles.
    """

    @property
    def lookback(self) -> int | None:
        return None

    @property
    def lookahead(self) -> int | None:
        return None

    def parts(self) -> tuple["Mask", ...]:
        """The simple masks that this one is made of."""
        return (self,)

    def __and__(self, other: "Mask") -> "Mask":
        return And(left=self, right=other)

    def __or__(self, other: "Mask") -> "Mask":
        return Or(left=self, right=other)


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Bidirectional(Mask):
    """Each query sees every key."""


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Causal(Mask):
    """Each query sees the keys up to its own position."""

    @property
    def lookahead(self) -> int | None:
        return 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Local(Mask):
    size: int

    def validate(self) -> None:
        self._at_least(1, "size")

    @property
    def lookback(self) -> int | None:
        return self.size - 1

    @property
    def lookahead(self) -> int | None:
        return 0


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class SlidingWindow(_Local):
    """Each query sees the last `size` keys, its own included."""


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Chunked(_Local):
    """Causal within chunks of `size` positions, counted from the row's first token."""


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class BidirectionalWindow(_Local):
    """Each query sees the keys less than `size` positions away, on both sides."""

    @property
    def lookahead(self) -> int | None:
        return self.size - 1


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class PrefixLM(Mask):
    """Causal, except that every query sees the first `length` keys. None takes each row's own prefix length."""

    length: int | None = None

    def validate(self) -> None:
        self._at_least(1, "length")

    @property
    def lookahead(self) -> int | None:
        return None if self.length is None else self.length - 1


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyPadding(Mask):
    """Hides padding keys. decodax's attention applies this to every mask."""


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class SameSegment(Mask):
    """Keeps packed sequences apart. decodax's attention applies this to every mask."""


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskFunction(Mask):
    """Your own elementwise `function(query: Tokens, key: Tokens) -> bool array`.

    Keys further than `max_lookback` before the query, or `max_lookahead` after it, are hidden whatever it returns.
    """

    function: Callable[..., Any]
    max_lookback: int | None = None
    max_lookahead: int | None = None

    def validate(self) -> None:
        self._at_least(0, "max_lookback", "max_lookahead")

    @property
    def lookback(self) -> int | None:
        return self.max_lookback

    @property
    def lookahead(self) -> int | None:
        return self.max_lookahead


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Pair(Mask):
    left: Mask
    right: Mask

    def _bound(self, left: int | None, right: int | None) -> int | None:
        raise NotImplementedError

    def parts(self) -> tuple[Mask, ...]:
        return self.left.parts() + self.right.parts()

    @property
    def lookback(self) -> int | None:
        return self._bound(self.left.lookback, self.right.lookback)

    @property
    def lookahead(self) -> int | None:
        return self._bound(self.left.lookahead, self.right.lookahead)


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class And(_Pair):
    """The keys that both masks show: `left & right`."""

    def _bound(self, left: int | None, right: int | None) -> int | None:
        return min((bound for bound in (left, right) if bound is not None), default=None)


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Or(_Pair):
    """The keys that either mask shows: `left | right`."""

    def _bound(self, left: int | None, right: int | None) -> int | None:
        return None if left is None or right is None else max(left, right)
