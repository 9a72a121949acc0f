"""Whose beam search is run. A rule says what may finish, what length is penalised, and when an input is done."""

import abc
import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ...configs.search import BeamSearch
from ..endings import is_eos
from ..state import SearchState
from .candidates import Candidates, Group


class Tally(struct.PyTreeNode):
    """How many of a group's sequences have finished, and how many of those as a step's top candidate."""

    finished: Int[Array, "batch *groups"]
    on_top: Int[Array, "batch *groups"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Standing:
    """Where a group of beams stands after a step.

    Attributes:
        worst: The score of the last of its finished sequences; -inf until there is one for each beam.
        hope: What its best live beam would score if it ended with a given length.
    """

    search: SearchState
    worst: Float[Array, " batch"]
    hope: Callable[[Int[Array, " batch"]], Float[Array, " batch"]]
    tally: Tally


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC):
    """What the libraries' beam searches differ in, with the answers that most of them give.

    Attributes:
        processes_logits: Whether processors act on logits, so that a ban renormalises.
        falls_back: Whether an input that finishes nothing gives its live beams.
    """

    config: BeamSearch
    processes_logits = False
    falls_back = True

    def penalized_length(self, search: SearchState, length: Int[Array, " batch"]) -> Int[Array, " batch"]:
        """The length in the penalty of a sequence with this many generated tokens."""
        return length

    def may_finish(self, search: SearchState, group: Group, pool: Candidates) -> Candidates:
        """The candidates that finish if they end here. `pool` holds the best ones that complete no stop."""
        if group.stops is not None:
            return group.best(group.size)
        return jax.tree.map(lambda array: array[:, : group.size], pool)

    @abc.abstractmethod
    def is_settled(self, standing: Standing) -> Bool[Array, " batch"]:
        """Whether the group's finished sequences are final."""


class Transformers(Rule):
    def is_settled(self, standing: Standing) -> Bool[Array, " batch"]:
        full = standing.worst > -jnp.inf
        if self.config.early_stopping is True:
            return full
        hope = standing.hope(standing.search.step + 1)
        if self.config.early_stopping == "never":
            hope = jnp.maximum(hope, standing.hope(standing.search.limit))
        return full & (hope <= standing.worst)


class AXLearn(Rule):
    falls_back = False

    def penalized_length(self, search: SearchState, length: Int[Array, " batch"]) -> Int[Array, " batch"]:
        return length + search.prefix_length - 1

    def may_finish(self, search: SearchState, group: Group, pool: Candidates) -> Candidates:
        """Every beam's EOS, however it ranks."""
        ends = group.taking(search.settings.eos_token_ids[:, None])
        if group.stops is None:
            return ends
        stopping = group.best(group.size, group.stops)
        return ends.join(stopping.only(~is_eos(search, stopping.token)))

    def is_settled(self, standing: Standing) -> Bool[Array, " batch"]:
        return standing.worst > standing.hope(standing.search.limit + 1)


class CTranslate2(Rule):
    processes_logits = True

    def is_settled(self, standing: Standing) -> Bool[Array, " batch"]:
        config = self.config
        tally = standing.tally
        size = config.num_beams // (config.num_beam_groups or 1)
        patience_is_spent = tally.finished >= max(1, math.floor(size * (config.patience or 1) + 0.5))
        # Without a length penalty, nothing can overtake a top candidate that has finished.
        top_is_final = (tally.on_top > 0) & (tally.finished >= min(config.num_return_sequences or 1, size))
        return jnp.where(standing.search.settings.strategy.length_penalty == 0, top_is_final, patience_is_spent)


RULES: dict[str, type[Rule]] = {"transformers": Transformers, "axlearn": AXLearn, "ctranslate2": CTranslate2}
