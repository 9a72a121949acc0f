"""A search's processors as two chains: one before the temperature, and one after it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxtyping import Array

from .protocol import Context, Processor, Scores, chain


class States(NamedTuple):
    early: Any
    late: Any


@dataclasses.dataclass(frozen=True)
class Stages:
    early: tuple[Processor, ...]
    late: tuple[Processor, ...]

    @classmethod
    def of(cls, processors: Sequence[Processor]) -> "Stages":
        return cls(tuple(one for one in processors if not one.late), tuple(one for one in processors if one.late))

    @property
    def is_empty(self) -> bool:
        return not self.early and not self.late

    def init(self, context: Context) -> States:
        return States(chain(*self.early).init(context), chain(*self.late).init(context))

    def before_temperature(self, scores: Scores, states: States, context: Context) -> tuple[Scores, States]:
        scores, early = chain(*self.early).update(scores, states.early, context)
        return scores, states._replace(early=early)

    def after_temperature(self, scores: Scores, states: States, context: Context) -> tuple[Scores, States]:
        scores, late = chain(*self.late).update(scores, states.late, context)
        return scores, states._replace(late=late)

    def stops(self, states: States, context: Context) -> Callable[[Array], Array] | None:
        """Whether each of some next tokens would stop its row, or None if neither chain has a stop rule."""
        both = chain(*self.early, *(dataclasses.replace(one, late=False) for one in self.late))
        rule = both.stops
        return None if rule is None else lambda tokens: rule(tokens, (*states.early, *states.late), context)
