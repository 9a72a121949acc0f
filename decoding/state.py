"""The one state of a search. Every leaf leads with the inputs or their beams, so no row depends on its batch."""

from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from .processors.protocol import Context, Scores
from .settings import Settings

_Tree = TypeVar("_Tree")


class Move(struct.PyTreeNode):
    """A token, the beam that it continues, and the model's log-prob of it."""

    token: Int[Array, "batch *beams"]
    parent: Int[Array, "batch *beams"]
    log_prob: Float[Array, "batch *beams"]


class Finished(struct.PyTreeNode):
    """Ended beams, best first in each group, or samples in their own places.

    The trace holds all but the last move of each."""

    score: Float[Array, "batch beams"]
    length: Int[Array, "batch beams"]
    reason: Int[Array, "batch beams"]
    last: Move

    def where(self, chosen: Bool[Array, "batch #beams"], others: Self) -> Self:
        return jax.tree.map(lambda ours, theirs: jnp.where(chosen, ours, theirs), self, others)


class Prediction(struct.PyTreeNode):
    """What the model made of one step. A beam is `faulty` if it gave NaN or was fed a bad id."""

    scores: Scores
    log_total: Float[Array, "rows 1"]
    faulty: Bool[Array, "batch beams"]

    def log_prob(
        self, beam: Int[Array, "batch count"], token: Int[Array, "batch count"]
    ) -> Float[Array, "batch count"]:
        rows = beam + self.faulty.shape[1] * jnp.arange(len(beam))[:, None]
        return self.scores[rows, token] - self.log_total[rows, 0]


class Choice(struct.PyTreeNode):
    """What a strategy made of it."""

    sums: Float[Array, "batch beams"]
    move: Move
    finished: Finished
    done: Bool[Array, " batch"]
    processor_state: Any
    branch: Int[Array, "batch beams"] | None = None
    tally: Int[Array, "batch groups 2"] | None = None
    stranded: Finished | None = None


class SearchState(struct.PyTreeNode):
    """A sample counts as a beam that never changes parent.

    Attributes:
        limit: The most steps that a row can take.
        sums: -inf for a beam slot that is not in use, and for a sample that has ended.
        tally: For each group of beams, how many sequences have finished, and how many as a step's top candidate.
        stranded: The live beams as results, kept from when their group stopped.
        nodes: Where each beam stands in the plan's automaton.
        notes: Like `trace`, by step and then by the beam that was fed.
    """

    cache: Any
    processor_state: Any
    settings: Settings
    prefix_length: Int[Array, " batch"]
    limit: Int[Array, " batch"]
    step: Int[Array, " batch"]
    done: Bool[Array, " batch"]
    history: Int[Array, "batch beams width"]
    sums: Float[Array, "batch beams"]
    last: Move
    trace: Move  # [batch, steps, beams]
    finished: Finished
    tally: Int[Array, "batch groups 2"] | None = None
    stranded: Finished | None = None
    nodes: Int[Array, "batch beams"] | None = None
    notes: dict[str, Any] | None = None

    @property
    def live(self) -> Bool[Array, "batch beams"]:
        return (self.sums > -jnp.inf) & ~self.done[:, None]

    def context(self, extras: Any = None) -> Context:
        batch, num_beams, width = self.history.shape
        per_input = (self.prefix_length, self.step, self.settings)
        prefix_length, step, settings = jax.tree.map(lambda array: jnp.repeat(array, num_beams, axis=0), per_input)
        tokens = self.history.reshape(batch * num_beams, width)
        return Context(tokens, prefix_length, step, self.live.reshape(-1), settings, extras)


def pick(tree: _Tree, index: Int[Array, "batch count"]) -> _Tree:
    """The given beams of each row of each leaf."""
    return jax.tree.map(lambda array: array[jnp.arange(len(index))[:, None], index], tree)
