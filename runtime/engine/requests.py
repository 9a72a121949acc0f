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
        source_positions: How many positions cross-attention sees of the source.
        prompt_room: It gets room for at least so long a prompt, so that it shares its arrays with those to come.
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
    source_positions: int = 0
    prompt_room: int = 0
    constrained: bool = False

    @property
    def source_length(self) -> int:
        return 0 if self.source is None else len(self.source)

    @property
    def prompt_capacity(self) -> int:
        """How many tokens its cache must have room for before the first step."""
        return max(len(self.prefix) - 1, self.prompt_room)

    @property
    def length(self) -> int:
        """How many tokens are read before the first step."""
        return self.source_length + len(self.prefix) - 1
