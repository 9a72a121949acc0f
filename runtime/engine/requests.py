"""What the engine is asked to decode."""

import dataclasses

import numpy as np
from jaxtyping import Float

from ...decoding.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """One checked input.

    Attributes:
        index: Its place among the inputs of its call.
        source: Token ids [length] or float features [length, ...], for a model that takes a source.
        settings: With one row.
        steps: The most tokens that it can generate.
        fewest_steps: How many it is sure to.
        reserves_steps: Whether its search should start with room for them all, if they are not too many.
        constrained: Whether its output is under a constraint.
    """

    index: int
    prefix: list[int]
    settings: Settings
    steps: int = 0
    fewest_steps: int = 0
    source: np.ndarray | None = None
    biases: Float[np.ndarray, "heads target source"] | None = None
    reserves_steps: bool = False
    constrained: bool = False

    @property
    def source_length(self) -> int:
        return 0 if self.source is None else len(self.source)

    @property
    def length(self) -> int:
        """How many tokens are read before the first step."""
        return self.source_length + len(self.prefix) - 1
