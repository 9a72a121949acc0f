"""The protocol of everything that edits a step's scores or stops a row."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ..metrics import Metrics
from ..settings import Settings

Scores = Float[Array, "rows vocab"]


class Context(struct.PyTreeNode):
    """What a processor may look at. Each beam is a row.

    Attributes:
        tokens: The prefix and then the generated tokens. Only the first `length` are real.
        step: How many tokens the row has generated.
        live: False for a row that is empty or whose input has finished; its scores are not used.
        extras: The third value of `tokens_to_scores`, if it returns one.
        metrics: This step's, with `output_metrics`.
    """

    tokens: Int[Array, "rows width"]
    prefix_length: Int[Array, " rows"]
    step: Int[Array, " rows"]
    live: Bool[Array, " rows"]
    settings: Settings
    extras: Any = None
    metrics: Metrics | None = None

    @property
    def length(self) -> Int[Array, " rows"]:
        return self.prefix_length + self.step

    def last_tokens(self, count: int) -> Int[Array, "rows count"]:
        """With -1 before the row's first token."""
        index = self.length[:, None] + jnp.arange(-count, 0)[None]
        return jnp.where(index >= 0, jnp.take_along_axis(self.tokens, index, axis=1, mode="clip"), -1)


def completions(
    words: Int[Array, "words width"], context: Context
) -> tuple[Int[Array, "1 words"], Bool[Array, "rows words"]]:
    """Each word's last token, and whether a row ends with the rest of it. -1 stands before a shorter word."""
    heads = words[None, :, :-1]
    return words[None, :, -1], ((heads == context.last_tokens(heads.shape[2])[:, None]) | (heads < 0)).all(axis=2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Processor:
    """`init(context) -> state` and `update(scores, state, context) -> (scores, state)`.

    The state's arrays lead with the rows, and follow their beams. A score of -inf bans a token.
    A stop rule also has `stops(tokens, state, context)`: whether each of these next tokens would end its row. It
    gets the state that `update` has just returned. See `after_temperature` for `late`.
    """

    init: Callable[[Context], Any]
    update: Callable[[Scores, Any, Context], tuple[Scores, Any]]
    stops: Callable[[Int[Array, "#rows count"], Any, Context], Bool[Array, "rows count"]] | None = None
    late: bool = False


def stateless(edit: Callable[[Scores, Context], Scores]) -> Processor:
    """A processor from `edit(scores, context) -> scores`."""
    return Processor(init=lambda context: (), update=lambda scores, state, context: (edit(scores, context), state))


def after_temperature(processor: Processor) -> Processor:
    """The processor, placed after sampling's temperature and before its filters. It cannot lift an earlier ban.

    Under a strategy that has no temperature, it runs after the other processors.
    """
    return dataclasses.replace(build_processor(processor), late=True)


def stop_when(ends: Callable[[Int[Array, "#rows count"], Context], Bool[Array, "#rows #count"]]) -> Processor:
    """A stop rule from `ends(next tokens, context)`. A row ends with the token for which it holds."""
    unchanged = stateless(lambda scores, context: scores)
    return dataclasses.replace(unchanged, stops=lambda tokens, state, context: ends(tokens, context))


def chain(*processors: Processor) -> Processor:
    """Runs the processors in order. A row stops when any of them says so."""
    if len({processor.late for processor in processors}) > 1:
        raise ValueError("a chain runs as one, so it cannot reach across the temperature; list its parts apart")

    def update(scores: Scores, states: tuple[Any, ...], context: Context) -> tuple[Scores, tuple[Any, ...]]:
        updated = []
        for processor, state in zip(processors, states, strict=True):
            scores, state = processor.update(scores, state, context)
            updated.append(state)
        return scores, tuple(updated)

    def stops(tokens: Array, states: tuple[Any, ...], context: Context) -> Array:
        pairs = zip(processors, states, strict=True)
        verdicts = [processor.stops(tokens, state, context) for processor, state in pairs if processor.stops]
        return functools.reduce(operator.or_, verdicts, jnp.zeros((len(context.step), tokens.shape[1]), bool))

    return Processor(
        init=lambda context: tuple(processor.init(context) for processor in processors),
        update=update,
        stops=stops if any(processor.stops for processor in processors) else None,
        late=any(processor.late for processor in processors),
    )


@functools.singledispatch
def build_processor(config: Any) -> Processor:
    """The processor of one entry of `Search.processors`."""
    if not isinstance(config, Processor):
        raise TypeError(
            f"{config!r} is not a Processor; wrap a function in decodax.stateless, "
            "or add a builder with @decodax.build_processor.register"
        )
    return config
