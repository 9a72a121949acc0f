"""Greedy search and sampling: each row takes one token, and never changes parent."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...configs.sampling import EntropySampling, Sampling
from ...configs.search import Greedy
from ..hypotheses import BRANCHES, Labels
from ..settings import as_count, as_number
from ..state import Choice
from ..step import Step
from ..strategy import Strategy, build_strategy
from ..top_k import best_tokens, row_max
from . import entropy
from .draw import Filters, draw


@build_strategy.register(Greedy)
class BestToken(Strategy):
    """Takes the best token at each step."""

    def choose(self, step: Step, state: Any) -> Choice:
        _, _, tokens = best_tokens(step.scores, jnp.zeros((len(step.scores), 1)), 1)
        return step.take(tokens)


@build_strategy.register(Sampling)
class Sampler(Strategy):
    """Draws each token under the temperature and the filters."""

    needs_key = True
    per_input = ("temperature", "top_k", "top_p", "min_p")

    def __init__(self, config: Sampling) -> None:
        super().__init__(config)
        self.num_rows = self.num_results

    def numbers(self) -> Any:
        numbers: dict[str, Any] = {
            "temperature": as_number(self.config.temperature, 1),
            "top_k": as_count(self.config.top_k),
            "top_p": as_number(self.config.top_p, 1),
            "min_p": as_number(self.config.min_p),
        }
        return Filters(**numbers)

    def _filters(self, step: Step) -> Filters:
        return step.context.settings.strategy

    def temperature(self, step: Step) -> Float[Array, " rows"]:
        temperature = self._filters(step).temperature
        return jnp.where(temperature == 0, 1, temperature)

    def _draw(self, step: Step) -> Int[Array, " rows"]:
        filters = self._filters(step)
        if step.tempered:
            filters = filters.replace(temperature=jnp.sign(filters.temperature))
        return draw(step.scores, row_max(step.scores), filters, step.keys.reshape(-1), step.context.live)

    def choose(self, step: Step, state: Any) -> Choice:
        return step.take(self._draw(step).reshape(step.sums.shape))


@build_strategy.register(EntropySampling)
class EntropySampler(Sampler):
    """Samples under filters that follow the model's uncertainty."""

    measures = True
    per_input = (*Sampler.per_input, *entropy.THRESHOLDS, "clarify_token_id")

    def numbers(self) -> entropy.Numbers:
        numbers: dict[str, Any] = {name: as_number(getattr(self.config, name)) for name in entropy.THRESHOLDS}
        numbers["clarify_token_id"] = as_count(self.config.clarify_token_id, -1)
        return entropy.Numbers(**numbers, base=super().numbers())

    def _filters(self, step: Step) -> Filters:
        return entropy.filters_of(entropy.branch_of(step.scores, step.context), step.context)

    def choose(self, step: Step, state: Any) -> Choice:
        branch = entropy.branch_of(step.scores, step.context)
        tokens = jnp.where(branch == entropy.CLARIFY, step.context.settings.strategy.clarify_token_id, self._draw(step))
        choice = step.take(tokens.reshape(step.sums.shape))
        return choice.replace(observed={"branches": Labels(branch.reshape(step.sums.shape), BRANCHES)})
