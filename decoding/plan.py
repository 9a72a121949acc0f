"""The part of a search that is compiled in."""

from typing import Any

from flax import struct

from ..configs.search import Search
from .constraints.tables import Constraints
from .processors.lists import TokenLists
from .strategy import Strategy, build_strategy


class Plan(struct.PyTreeNode, kw_only=True):
    """A pytree whose only arrays are the tables of its token lists and constraints.

    Attributes:
        search: The config without its per-row numbers and token lists.
        builder: What is registered for that config, so that registering anew compiles anew.
        steps: How many a search has room for.
        normalize: Whether the model's scores are logits.
        always_answers: A row that finishes nothing gives its live beams, whatever the rule says.
        keeps_trace: Results hold every beam's moves, and all the finished sequences.
    """

    search: Search = struct.field(pytree_node=False)
    builder: Any = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)
    normalize: bool = struct.field(pytree_node=False)
    has_minimum: bool = struct.field(pytree_node=False)
    has_penalties: bool = struct.field(pytree_node=False)
    always_answers: bool = struct.field(pytree_node=False, default=False)
    keeps_trace: bool = struct.field(pytree_node=False, default=False)
    lists: TokenLists
    constraints: Constraints | None

    @property
    def strategy(self) -> Strategy:
        return build_strategy(self.search)

    @property
    def forces_bos(self) -> bool:
        """Whether a prefix of one token is always followed by a given one."""
        return self.lists.forced_first is not None

    @property
    def forces_eos(self) -> bool:
        """Whether the last token under the length limit is always EOS."""
        return self.lists.forced_last is not None

    @property
    def measures(self) -> bool:
        """Whether a step computes its uncertainty metrics."""
        return self.search.output_metrics or self.strategy.measures

    @property
    def observes(self) -> bool:
        """Whether a step wants the model's attention scores, and records more than its moves."""
        return self.measures or self.search.output_attentions
