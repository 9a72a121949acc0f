"""The compiled programs that fill, step and read a lane's slots. Each slot holds one input's search."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from ...decoding import loop
from ...decoding.bounded import BoundedJit, bounded_jit
from ...decoding.control import step_while
from ...decoding.finish import finish
from ...decoding.growth import grown
from ...decoding.partition import Partitioned
from ...decoding.plan import Plan
from ...decoding.scores import make_tokens_to_scores
from ...decoding.state import SearchState
from ...layers.sharding import by_heads
from .prefill import Staged


def is_outgrown(plan: Plan, state: SearchState, stride: int) -> Any:
    """Which searches may not have room for `stride` more passes of the model, on the device or on the host."""
    in_one_pass = 1 + (plan.search.prompt_lookup_num_tokens or 0)
    return (state.step + stride * in_one_pass > plan.steps) & (state.limit > plan.steps)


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


def _written(state: SearchState, slots: Int[Array, " count"], new: SearchState) -> SearchState:
    """The state with the new searches in these slots. Among several, one whose slot is past the end is dropped."""

    def write(old: Array, new: Array) -> Array:
        rows = len(new) // len(slots)
        if len(slots) == 1:
            return jax.lax.dynamic_update_slice_in_dim(old, new, slots[0] * rows, 0, allow_negative_indices=False)
        return old.at[(slots[:, None] * rows + jnp.arange(rows)[None]).reshape(-1)].set(new, mode="drop")

    return jax.tree.map(write, state, new)


def _started(plan: Plan, staged: Staged, rows: Int[Array, " #count"], count: int) -> SearchState:
    """The searches of some staged inputs, or `count` copies of one's."""

    def take(path: Any, leaf: Array) -> Array:
        return jnp.broadcast_to(_per_row(path, leaf)[rows], (count, *leaf.shape[1:]))

    own = jax.tree.map_with_path(take, staged)
    limit = jnp.minimum(own.settings.limit(own.lengths), own.room)
    return jax.tree.map_with_path(_per_row, loop.init(plan, own.cache, own.prefix, own.lengths, own.settings, limit))


@bounded_jit()
def start(
    plan: Plan, model: Partitioned, staged: Staged, row: Int[Array, ""], *, mesh: Mesh | None, count: int
) -> SearchState:
    """A state with one staged input in every slot."""
    tokens_to_scores = make_tokens_to_scores(model.whole(), attention=True)
    return by_heads(loop.with_room_to_observe(plan, tokens_to_scores, _started(plan, staged, row[None], count)), mesh)


@bounded_jit(donate_argnums=1)
def refill(
    plan: Plan,
    state: SearchState,
    slots: Int[Array, " count"],
    staged: Staged,
    rows: Int[Array, " count"],
    *,
    mesh: Mesh | None,
) -> SearchState:
    """Overwrites slots, since a weight of 0 would not hide a stale NaN. `observed` is only read once rewritten."""
    written = _written(state.replace(observed=None), slots, _started(plan, staged, rows, len(rows)))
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
    most_done: Int[Array, ""],
    *,
    mesh: Mesh | None,
    stride: int,
) -> SearchState:
    """Steps until `most_done` busy slots' searches are done, or one has taken `most_steps` tokens or needs room."""
    tokens_to_scores = make_tokens_to_scores(model.whole(), attention=plan.observes)
    before = state.step

    def going(state: SearchState) -> Array:
        pauses = (state.step - before >= most_steps) | is_outgrown(plan, state, stride)
        return ~(pauses & ~state.done).any() & ((busy & state.done).sum() < most_done)

    state = state.replace(done=state.done | ~busy)
    return by_heads(step_while(going, functools.partial(loop.step, plan, tokens_to_scores), state, stride), mesh)


results = BoundedJit(finish)
