"""One group of beams at one step: the candidates that may finish, and those that go on."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ..endings import is_eos
from ..plan import Plan
from ..state import SearchState, pick
from ..top_k import best_tokens, top_k


class Candidates(struct.PyTreeNode):
    """A sum of -inf marks no candidate."""

    sums: Float[Array, "batch count"]
    parent: Int[Array, "batch count"]
    token: Int[Array, "batch count"]

    def only(self, kept: Bool[Array, "batch #count"]) -> Self:
        return self.replace(sums=jnp.where(kept, self.sums, -jnp.inf))

    def join(self, other: Self) -> Self:
        return jax.tree.map(lambda ours, theirs: jnp.concat([ours, theirs], axis=1), self, other)


class Group(struct.PyTreeNode):
    """A candidate's sum is its beam's offset plus its token's score. `stops` marks tokens that complete a stop."""

    scores: Float[Array, "batch beams vocab"]
    offsets: Float[Array, "batch beams"]
    stops: Bool[Array, "batch beams vocab"] | None
    nodes: Int[Array, "batch beams"] | None

    def best(self, count: int, among: Bool[Array, "batch beams vocab"] | None = None) -> Candidates:
        scores = self.scores if among is None else jnp.where(among, self.scores, -jnp.inf)
        return Candidates(*best_tokens(scores.reshape(-1, scores.shape[2]), self.offsets, count))

    def taking(self, tokens: Int[Array, "batch #beams count"]) -> Candidates:
        """Each beam with each of its tokens, of which -1 is none."""
        tokens, offsets = jnp.broadcast_to(tokens, (*self.offsets.shape, tokens.shape[2])), self.offsets[:, :, None]
        scores = jnp.take_along_axis(self.scores, tokens, axis=2, mode="clip")
        sums = jnp.where((tokens >= 0) & (offsets > -jnp.inf), scores + offsets, -jnp.inf)
        found = Candidates(sums, jax.lax.broadcasted_iota(jnp.int32, tokens.shape, 1), jnp.maximum(tokens, 0))
        return jax.tree.map(lambda array: array.reshape(len(array), -1), found)

    def favourites(self) -> Candidates:
        """Each beam with its own best token."""
        scores = self.scores.reshape(-1, self.scores.shape[2])
        return self.taking(best_tokens(scores, jnp.zeros((len(scores), 1)), 1)[2].reshape(*self.offsets.shape, 1))

    def stopped(self, candidates: Candidates) -> Bool[Array, "batch count"] | bool:
        rows = jnp.arange(len(self.offsets))[:, None]
        return self.stops is not None and self.stops[rows, candidates.parent, candidates.token]


def _by_progress(pool: Candidates, needed: Int[Array, "batch count"], count: int) -> Candidates:
    """Deals the slots in rounds among the candidates that need the same number of tokens, the nearest to done first."""
    index = jax.lax.broadcasted_iota(jnp.int32, needed.shape, 1)
    needed, _, parent, token, order = jax.lax.sort((needed, -pool.sums, pool.parent, pool.token, index), num_keys=4)
    pool = pick(pool, order)
    pool = pool.only((index == 0) | (parent != jnp.roll(parent, 1, 1)) | (token != jnp.roll(token, 1, 1)))
    real = pool.sums > -jnp.inf
    earlier = jnp.cumsum(real, axis=1) - real
    rounds = earlier - jax.lax.cummax(jnp.where(needed != jnp.roll(needed, 1, 1), earlier, 0), axis=1)
    return pick(pool, top_k(jnp.where(real, -rounds.astype(jnp.float32), -jnp.inf), count)[1])


def candidates(plan: Plan, state: SearchState, group: Group) -> tuple[Candidates, Candidates, Bool[Array, " batch"]]:
    """Those that the rule lets finish, the group's next beams, and whether a score is NaN."""
    _, size, vocab_size = group.scores.shape
    eos = state.settings.eos_token_ids
    # Even if each beam's EOS ids all come first, enough are left. Any number of tokens may complete a stop, though.
    pool = group.best(min(1 + eos.shape[1], vocab_size) * size, None if group.stops is None else ~group.stops)
    broken = jnp.isnan(pool.sums).any(axis=1)
    if plan.beam_search.rule == "axlearn":
        ends = group.taking(eos[:, None])
        if group.stops is not None:
            stopping = group.best(size, group.stops)
            ends = ends.join(stopping.only(~is_eos(state, stopping.token)))
    else:
        ends = jax.tree.map(lambda array: array[:, :size], pool) if group.stops is None else group.best(size)
    if not plan.has_phrases or plan.automaton is None or group.nodes is None:
        pool = pool.only(~is_eos(state, pool.token))
        return ends, pick(pool, top_k(pool.sums, size)[1]), broken

    # Placing a phrase costs log-probability, so a beam that has done so would never rank among the first.
    favourites = group.favourites()
    same = (favourites.parent[:, :, None] == ends.parent[:, None]) & (
        favourites.token[:, :, None] == ends.token[:, None]
    )
    start = state.settings.constraint_start
    wanted = ((plan.automaton.needed[start] > 0) & (plan.automaton.default[start] > 0))[:, None]
    ends = ends.join(favourites.only(wanted & ~(same & (ends.sums > -jnp.inf)[:, None]).any(axis=2)))
    pool = pool.join(favourites).join(group.taking(plan.automaton.few_edges(group.nodes)[0]))
    pool = pool.only(~(is_eos(state, pool.token) | group.stopped(pool)))
    needed = plan.automaton.needed[plan.automaton.after(pick(group.nodes, pool.parent), pool.token)]
    return ends, _by_progress(pool, jnp.where(wanted, needed, 0), size), broken
