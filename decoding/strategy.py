"""The protocol of strategies: what chooses each row's next token."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Array, Float, Int

from ..configs.search import Search
from .processors.protocol import Context
from .state import Choice, Finished, SearchState

if TYPE_CHECKING:
    from .step import Step


class Strategy:
    """Subclass this, write `choose`, and add `@decodax.build_strategy.register(YourConfig)`.

    Processors, stop rules, constraints, length limits, `Generator` and `Evaluator` then work with it.

    Attributes:
        config: The config, with None in place of the numbers that differ for each input, and of its token lists.
        num_rows: How many sequences each input has at once.
        reorders: Whether a row may continue another row of its input, as beams do. Only the first row then starts live.
        needs_key: Whether it draws at random, from `step.keys`.
        per_input: Names of the config's numbers that may differ for each input, and change without a new compile.
            Read them from `step.numbers`.
        processes_logits: Whether processors act on logits, so that a ban renormalises, or on log-probs.
        measures: Whether it reads `step.context.metrics`.
    """

    num_rows: int = 1
    reorders: bool = False
    needs_key: bool = False
    per_input: tuple[str, ...] = ()
    processes_logits: bool = True
    measures: bool = False

    def __init__(self, config: Any) -> None:
        self.config = config

    def init(self, context: Context) -> Any:
        """The strategy's own state: any pytree of arrays that lead with the inputs, or with all their rows."""
        return None

    def choose(self, step: "Step", state: Any) -> Choice:
        """Each row's next token, usually as `step.take(tokens, state=state)`."""
        raise NotImplementedError(f"{type(self).__name__} needs a choose method")

    @property
    def num_results(self) -> int:
        """How many of an input's sequences are returned."""
        return getattr(self.config, "num_return_sequences", None) or 1

    @property
    def group_size(self) -> int:
        """How many rows compete with each other. They start out equal, so only the first is live."""
        return self.num_rows if self.reorders else 1

    def numbers(self) -> Any:
        """One input's `per_input` numbers, as a pytree of NumPy scalars."""
        return {name: np.asarray(getattr(self.config, name)) for name in self.per_input}

    def temperature(self, step: "Step") -> Float[Array, " rows"] | float:
        """What the scores are divided by before the processors that come after the temperature."""
        return 1.0

    def final_scores(
        self, search: SearchState, sums: Float[Array, "batch count"], length: Int[Array, " batch"]
    ) -> Float[Array, "batch count"]:
        """The scores of sequences that end with these running sums and lengths."""
        return sums

    def results(self, search: SearchState) -> Finished:
        """The finished sequences in the order in which they are returned: best first, if only some of them are."""
        if self.num_results == self.num_rows and not self.reorders:
            return search.finished
        return search.finished.best_first()

    def live_results(self, search: SearchState) -> Finished | None:
        """The unfinished sequences, if the config asks for them."""
        return None


@functools.singledispatch
def build_strategy(config: Search) -> Strategy:
    """The strategy that is registered for a config's class, or for the nearest of its bases."""
    name = type(config).__name__
    raise TypeError(f"{name} has no strategy; add one with @decodax.build_strategy.register({name})")
