"""The one state of a search. Every leaf leads with the inputs or their beams, so no row depends on its batch."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from .plan import Settings
from .processors import Context

_Tree = TypeVar("_Tree")


class Move(struct.PyTreeNode):
    """A token, the beam that it continues, and the model's log-prob of it."""

    token: Int[Array, "batch *beams"]
    parent: Int[Array, "batch *beams"]
    log_prob: Float[Array, "batch *beams"]


class Finished(struct.PyTreeNode):
    """Sequences that have ended, best first. The trace holds all but the last move of each."""

    score: Float[Array, "batch beams"]
    length: Int[Array, "batch beams"]
    reason: Int[Array, "batch beams"]
    last: Move


class SearchState(struct.PyTreeNode):
    """`limit` is the most steps a row can take, and `sums` is -inf for a beam slot that is not in use."""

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


def choose_rows(rows: Bool[Array, " batch"], chosen: _Tree, others: _Tree) -> _Tree:
    return jax.tree.map(lambda a, b: jnp.where(rows[:, None], a, b), chosen, others)
