"""Beam search under `Phrases`. Placing one costs log-probability, so a beam that has would be pruned."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ..constraints.automaton import Automaton
from ..endings import is_eos
from ..state import SearchState, pick
from ..top_k import top_k
from .candidates import Candidates, Group


def _has_phrases(automaton: Automaton, search: SearchState) -> Bool[Array, "batch 1"]:
    start = search.settings.constraint.node
    return ((automaton.needed[start] > 0) & (automaton.default[start] > 0))[:, None]


def with_favourites(automaton: Automaton, search: SearchState, group: Group, ends: Candidates) -> Candidates:
    """The candidates that may finish and, for inputs that have phrases, each beam's own best one."""
    favourites = group.favourites()
    same_parent = favourites.parent[:, :, None] == ends.parent[:, None]
    same_token = favourites.token[:, :, None] == ends.token[:, None]
    listed = (same_parent & same_token & (ends.sums > -jnp.inf)[:, None]).any(axis=2)
    return ends.join(favourites.only(_has_phrases(automaton, search) & ~listed))


def _by_progress(pool: Candidates, needed: Int[Array, "batch pool"], count: int) -> Candidates:
    """Deals the beams in rounds among the candidates that need the same number of tokens, the nearest to done first."""
    index = jax.lax.broadcasted_iota(jnp.int32, needed.shape, 1)
    needed, _, parent, token, order = jax.lax.sort((needed, -pool.sums, pool.parent, pool.token, index), num_keys=4)
    first_of_its_kind = (index == 0) | (parent != jnp.roll(parent, 1, 1)) | (token != jnp.roll(token, 1, 1))
    pool = pick(pool, order).only(first_of_its_kind)
    real = pool.sums > -jnp.inf
    earlier = jnp.cumsum(real, axis=1) - real
    rounds = earlier - jax.lax.cummax(jnp.where(needed != jnp.roll(needed, 1, 1), earlier, 0), axis=1)
    return pick(pool, top_k(jnp.where(real, -rounds.astype(jnp.float32), -jnp.inf), count)[1])


def next_beams(automaton: Automaton, search: SearchState, group: Group, pool: Candidates) -> Candidates:
    """The group's next beams, from the best candidates, each beam's own best, and those that advance a phrase."""
    assert group.nodes is not None
    advancing, _ = automaton.few_edges(group.nodes)
    pool = pool.join(group.favourites()).join(group.taking(advancing))
    pool = pool.only(~(is_eos(search, pool.token) | group.stopped(pool)))
    needed = automaton.needed[automaton.after(pick(group.nodes, pool.parent), pool.token)]
    return _by_progress(pool, jnp.where(_has_phrases(automaton, search), needed, 0), group.size)
