"""One group of beams at one step, and its candidates: each a beam with a next token."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ..state import side_by_side
from ..top_k import best_tokens


class Candidates(struct.PyTreeNode):
    """Beams of a group, each with a next token and the running sum that it would give. -inf marks no candidate."""

    sums: Float[Array, "batch count"]
    parent: Int[Array, "batch count"]
    token: Int[Array, "batch count"]

    def only(self, kept: Bool[Array, "batch #count"]) -> "Candidates":
        return self.replace(sums=jnp.where(kept, self.sums, -jnp.inf))

    def join(self, other: "Candidates") -> "Candidates":
        return side_by_side(self, other)


class Group(struct.PyTreeNode):
    """Beams that compete with each other. A candidate's sum is its beam's offset plus its token's score.

    Attributes:
        stops: Marks the tokens that would complete a stop.
        nodes: Where each beam stands in the constraints' automaton.
    """

    scores: Float[Array, "batch beams vocab"]
    offsets: Float[Array, "batch beams"]
    stops: Bool[Array, "batch beams vocab"] | None
    nodes: Int[Array, "batch beams"] | None

    @property
    def size(self) -> int:
        return self.offsets.shape[1]

    def best(self, count: int, among: Bool[Array, "batch beams vocab"] | None = None) -> Candidates:
        """The candidates with the largest sums, in order."""
        scores = self.scores if among is None else jnp.where(among, self.scores, -jnp.inf)
        return Candidates(*best_tokens(scores.reshape(-1, scores.shape[2]), self.offsets, count))

    def taking(self, tokens: Int[Array, "batch #beams count"]) -> Candidates:
        """Each beam with each of its tokens, of which -1 is none."""
        tokens = jnp.broadcast_to(tokens, (*self.offsets.shape, tokens.shape[2]))
        offsets = self.offsets[:, :, None]
        scores = jnp.take_along_axis(self.scores, tokens, axis=2, mode="clip")
        sums = jnp.where((tokens >= 0) & (offsets > -jnp.inf), scores + offsets, -jnp.inf)
        found = Candidates(sums, jax.lax.broadcasted_iota(jnp.int32, tokens.shape, 1), jnp.maximum(tokens, 0))
        return jax.tree.map(lambda array: array.reshape(len(array), -1), found)

    def favourites(self) -> Candidates:
        """Each beam with its own best token."""
        scores = self.scores.reshape(-1, self.scores.shape[2])
        _, _, tokens = best_tokens(scores, jnp.zeros((len(scores), 1)), 1)
        return self.taking(tokens.reshape(*self.offsets.shape, 1))

    def stopped(self, candidates: Candidates) -> Bool[Array, "batch count"] | bool:
        """Whether each candidate completes a stop."""
        rows = jnp.arange(len(self.offsets))[:, None]
        return self.stops is not None and self.stops[rows, candidates.parent, candidates.token]
