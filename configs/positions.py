"""The ways a stack can tell its layers where each token is."""

import dataclasses

from .base import Config
from .serialization import register


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class RelativePositions(Config):
    """T5's learned bias by bucketed distance, shared by all the layers of a stack."""

    num_buckets: int = 32
    max_distance: int = 128

    def validate(self) -> None:
        self._at_least(4, "num_buckets")
        self._at_least(self.num_buckets // 2 + 1, "max_distance")


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class LearnedPositions(Config):
    """A table added to the embeddings, whose first `offset` rows are unused (BART has 2)."""

    offset: int = 0

    def validate(self) -> None:
        self._at_least(0, "offset")


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearScaling(Config):
    """Slows every rotary frequency by `factor`."""

    factor: float

    def validate(self) -> None:
        self._positive("factor")


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama3Scaling(Config):
    """Slows the low rotary frequencies by `factor`, keeps the high ones, and blends between them."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def validate(self) -> None:
        self._positive(*self.field_names())
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError(f"high_freq_factor={self.high_freq_factor} must exceed {self.low_freq_factor=}")


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class RotaryPositions(Config):
    """Rotates queries and keys, pairing each feature in a head's first half with one in its second."""

    base: float = 10_000.0
    scaling: LinearScaling | Llama3Scaling | None = None

    def validate(self) -> None:
        self._positive("base")
