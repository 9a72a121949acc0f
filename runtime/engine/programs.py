"""The compiled programs that fill, step and read a lane's slots. Each slot holds one input's search."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from ...decoding import loop
from ...decoding.bounded import bounded_jit
from ...decoding.finish import finish
from ...decoding.growth import grown
from ...decoding.hypotheses import Hypotheses
from ...decoding.partition import Partitioned
from ...decoding.plan import Plan
from ...decoding.scores import make_tokens_to_scores
from ...decoding.state import SearchState
from ...layers.sharding import by_heads
from .prefill import Staged


def is_outgrown(plan: Plan, state: SearchState) -> Any:
    """Which searches may not have room for another pass of the model, on the device or on the host."""
    in_one_pass = 1 + (plan.search.prompt_lookup_num_tokens or 0)
    return (state.step + in_one_pass > plan.steps) & (state.limit > plan.steps)


def _per_row(path: Any, leaf: Array) -> Array:
    if not leaf.ndim:
        name = jax.tree_util.keystr(path)
        raise ValueError(f"the state at {name} is a scalar, but rows start at different times; give it a batch axis")
    return leaf


def rows_of(state: SearchState, slots: Any) -> SearchState:
    """The searches in these slots, of a state on the device or on the host."""
    count = len(state.step)

    def take(leaf: Any) -> Any:
        rows = len(leaf) // count
        return leaf.reshape(count, rows, *leaf.shape[1:])[slots].reshape(len(slots) * rows, *leaf.shape[1:])

    return jax.tree.map(take, state)


def _written(state: SearchState, slot: Int[Array, ""], new: SearchState) -> SearchState:
    def write(old: Array, new: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(old, new, slot * len(new), 0, allow_negative_indices=False)

    return jax.tree.map(write, state, new)


def _started(plan: Plan, staged: Staged, row: Int[Array, ""], count: int) -> SearchState:
    """`count` copies of a staged input's search."""

    def repeat(path: Any, leaf: Array) -> Array:
        return jnp.broadcast_to(jax.lax.dynamic_index_in_dim(_per_row(path, leaf), row), (count, *leaf.shape[1:]))

    own = jax.tree.map_with_path(repeat, staged)
    limit = jnp.minimum(own.settings.limit(own.lengths), own.room)
    return jax.tree.map_with_path(_per_row, loop.init(plan, own.cache, own.prefix, own.lengths, own.settings, limit))


@bounded_jit()
def start(
    plan: Plan, model: Partitioned, staged: Staged, row: Int[Array, ""], *, mesh: Mesh | None, count: int
) -> SearchState:
    """A state with one staged input in every slot."""
    tokens_to_scores = make_tokens_to_scores(model.whole(), attention=True)
    return by_heads(loop.with_room_to_observe(plan, tokens_to_scores, _started(plan, staged, row, count)), mesh)


@bounded_jit(donate_argnums=1)
def refill(
    plan: Plan, state: SearchState, slot: Int[Array, ""], staged: Staged, row: Int[Array, ""], *, mesh: Mesh | None
) -> SearchState:
    """Overwrites a slot, since a weight of 0 would not hide a stale NaN. `observed` is only read once rewritten."""
    written = _written(state.replace(observed=None), slot, _started(plan, staged, row, 1))
    return by_heads(written.replace(observed=state.observed), mesh)


@bounded_jit()
def resize(plan: Plan, state: SearchState, slots: Int[Array, " count"], *, mesh: Mesh | None) -> SearchState:
    """A state of the searches in these slots, with room for the plan's steps."""
    return by_heads(grown(plan, rows_of(state, slots)), mesh)


@bounded_jit(donate_argnums=2)
def advance(
    plan: Plan,
    model: Partitioned,
    state: SearchState,
    busy: Bool[Array, " slots"],
    most_steps: Int[Array, ""],
    *,
    mesh: Mesh | None,
) -> SearchState:
    """Steps until a busy slot's search is done, has taken `most_steps` tokens, or needs more room."""
    tokens_to_scores = make_tokens_to_scores(model.whole(), attention=plan.observes)
    before = state.step

    def going(state: SearchState) -> Array:
        pauses = state.done | (state.step - before >= most_steps) | is_outgrown(plan, state)
        return ~(busy & pauses).any()

    state = state.replace(done=state.done | ~busy)
    return by_heads(jax.lax.while_loop(going, functools.partial(loop.step, plan, tokens_to_scores), state), mesh)


@bounded_jit()
def results(plan: Plan, state: SearchState) -> Hypotheses:
    """The results of a state with one slot, without the axis for the inputs."""
    return jax.tree.map(lambda leaf: leaf[0], finish(plan, state))
