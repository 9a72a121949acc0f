"""The protocol of everything that edits a step's scores."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from flax import struct
from jaxtyping import Array, Bool, Float, Int

from .plan import Settings

Scores = Float[Array, "rows vocab"]


class Context(struct.PyTreeNode):
    """What a processor may look at. Each beam is a row.

    Attributes:
        tokens: The prefix and then the generated tokens. Only the first `length` are real.
        step: How many tokens the row has generated.
        live: False for a beam slot that is empty or whose input has finished; its scores are not used.
        extras: The third value of `tokens_to_scores`, if it returns one.
    """

    tokens: Int[Array, "rows width"]
    prefix_length: Int[Array, " rows"]
    step: Int[Array, " rows"]
    live: Bool[Array, " rows"]
    settings: Settings
    extras: Any = None

    @property
    def length(self) -> Int[Array, " rows"]:
        return self.prefix_length + self.step


@dataclasses.dataclass(frozen=True, kw_only=True)
class Processor:
    """`init(context) -> state` and `update(scores, state, context) -> (scores, state)`.

    The state's arrays lead with the rows, and follow their beams. A score of -inf bans a token.
    """

    init: Callable[[Context], Any]
    update: Callable[[Scores, Any, Context], tuple[Scores, Any]]


def stateless(edit: Callable[[Scores, Context], Scores]) -> Processor:
    """A processor from `edit(scores, context) -> scores`."""
    return Processor(init=lambda context: (), update=lambda scores, state, context: (edit(scores, context), state))


IDENTITY = stateless(lambda scores, context: scores)


def chain(*processors: Processor) -> Processor:
    """Runs the processors in order."""
    if not processors:
        return IDENTITY

    def update(scores: Scores, states: tuple[Any, ...], context: Context) -> tuple[Scores, tuple[Any, ...]]:
        updated = []
        for processor, state in zip(processors, states, strict=True):
            scores, state = processor.update(scores, state, context)
            updated.append(state)
        return scores, tuple(updated)

    return Processor(init=lambda context: tuple(processor.init(context) for processor in processors), update=update)


@functools.singledispatch
def build_processor(config: Any) -> Processor:
    """The processor of one entry of `Search.processors`."""
    if not isinstance(config, Processor):
        raise TypeError(
            f"{config!r} is not a Processor; wrap a function in decodax.stateless, "
            "or add a builder with @decodax.build_processor.register"
        )
    return config
