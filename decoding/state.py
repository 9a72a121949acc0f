"""The one state of a search. Every leaf leads with the inputs or their beams, so no row depends on its batch."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from .processors.protocol import Context, Scores
from .settings import Settings
from .top_k import top_k


class Move(struct.PyTreeNode):
    """A token, the beam that it continues, and the model's log-prob of it."""

    token: Int[Array, "batch *beams"]
    parent: Int[Array, "batch *beams"]
    log_prob: Float[Array, "batch *beams"]


class Finished(struct.PyTreeNode):
    """Sequences that have ended. The trace holds all but the last move of each."""

    score: Float[Array, "batch beams"]
    length: Int[Array, "batch beams"]
    reason: Int[Array, "batch beams"]
    last: Move

    def where(self, chosen: Bool[Array, "batch #beams"], others: "Finished") -> "Finished":
        """These sequences where `chosen`, and the others elsewhere."""
        return jax.tree.map(lambda ours, theirs: jnp.where(chosen, ours, theirs), self, others)

    def best_first(self) -> "Finished":
        """The same sequences by falling score; equal ones keep their order."""
        return pick(self, top_k(self.score, self.score.shape[1])[1])


class Prediction(struct.PyTreeNode):
    """The model's scores at one step, which less `log_total` are its log-probs.

    A beam is `faulty` if it gave NaN or was fed a bad id.
    """

    scores: Scores
    log_total: Float[Array, "rows 1"]
    faulty: Bool[Array, "batch beams"]

    def move(self, parent: Int[Array, "batch count"], token: Int[Array, "batch count"]) -> Move:
        """The moves that continue these beams with these tokens."""
        rows = parent + self.faulty.shape[1] * jnp.arange(len(parent))[:, None]
        return Move(token, parent, self.scores[rows, token] - self.log_total[rows, 0])


class Choice(struct.PyTreeNode):
    """A strategy's decision at one step.

    Attributes:
        sums: Each row's new running sum, which is -inf if it does not go on.
        finished: All of the input's sequences that have ended so far.
        state: The strategy's own.
        observed: Arrays [batch, beams] that results should hold for each step, under the names of `Hypotheses`.
    """

    sums: Float[Array, "batch beams"]
    move: Move
    finished: Finished
    done: Bool[Array, " batch"]
    state: Any = None
    observed: dict[str, Any] = struct.field(default_factory=dict)


class SearchState(struct.PyTreeNode):
    """A search between two steps. A sample counts as a beam that never changes parent.

    Attributes:
        limit: The most steps that a row can take.
        sums: What the strategy ranks by so far; -inf for a row that is not in use. The model's own log-probs are apart
            from it, in `trace`.
        trace: Each step's moves, [batch, steps, beams].
        nodes: Where each beam stands in the constraints' automaton.
        observed: Metrics, attention weights and the like: as in `trace`, by step and then by the beam that was fed.
    """

    cache: Any
    processor_state: Any
    strategy_state: Any
    settings: Settings
    prefix_length: Int[Array, " batch"]
    limit: Int[Array, " batch"]
    step: Int[Array, " batch"]
    done: Bool[Array, " batch"]
    history: Int[Array, "batch beams width"]
    sums: Float[Array, "batch beams"]
    last: Move
    trace: Move
    finished: Finished
    nodes: Int[Array, "batch beams"] | None = None
    observed: dict[str, Any] | None = None

    @property
    def live(self) -> Bool[Array, "batch beams"]:
        return (self.sums > -jnp.inf) & ~self.done[:, None]

    def by_row[Tree](self, tree: Tree) -> Tree:
        """Repeats each input's entries for each of its beams."""
        return jax.tree.map(lambda array: jnp.repeat(array, self.sums.shape[1], axis=0), tree)

    def context(self, extras: Any = None) -> Context:
        """What processors see of this state."""
        return Context(
            tokens=jax.lax.collapse(self.history, 0, 2),
            prefix_length=self.by_row(self.prefix_length),
            step=self.by_row(self.step),
            live=self.live.reshape(-1),
            settings=self.by_row(self.settings),
            extras=extras,
        )


def pick[Tree](tree: Tree, index: Int[Array, "batch count"]) -> Tree:
    """The given beams of each row of each leaf."""
    return jax.tree.map(lambda array: array[jnp.arange(len(index))[:, None], index], tree)


def side_by_side[Tree](first: Tree, second: Tree) -> Tree:
    """The beams of two trees of one structure, as one."""
    return jax.tree.map(lambda ours, theirs: jnp.concat([ours, theirs], axis=1), first, second)
