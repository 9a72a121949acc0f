"""Gives a search that is under way room for more steps."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from . import cache as caches
from .plan import Plan
from .processors.builtin import stages_of
from .state import SearchState


def overlaid[Tree](tree: Any, under: Tree) -> Tree:
    """`under`, with each leaf of `tree` laid over the first entries of its own, and cut where it is larger."""

    def overlay(leaf: Array, base: Array) -> Array:
        if jnp.shape(leaf) == jnp.shape(base):
            return leaf
        return jax.lax.dynamic_update_slice(base, leaf[tuple(map(slice, base.shape))], [0] * base.ndim)

    return jax.tree.map(overlay, tree, under)


def _padded(array: Array, axis: int, extra: int) -> Array:
    return jnp.pad(array, [(0, extra if index == axis else 0) for index in range(array.ndim)])


def grown(plan: Plan, state: SearchState) -> SearchState:
    """The state with room for the plan's steps, which are more than it has room for."""
    steps = state.trace.token.shape[1]
    extra = plan.steps - steps
    state = state.replace(
        cache=caches.grow(state.cache, steps, plan.steps),
        history=_padded(state.history, 2, extra),
        trace=jax.tree.map(lambda array: _padded(array, 1, extra), state.trace),
        observed=jax.tree.map(lambda array: _padded(array, 1, extra), state.observed),
    )
    # A user's state may be as wide as the tokens that it sees.
    context = state.context()
    return state.replace(
        processor_state=overlaid(state.processor_state, stages_of(plan).init(context)),
        strategy_state=overlaid(state.strategy_state, plan.strategy.init(context)),
    )
