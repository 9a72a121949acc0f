"""Why a sequence ends."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .constraints.enforce import meets
from .hypotheses import CONTEXT, DEAD_END, EMPTY, EOS, LENGTH, NAN, STOP
from .plan import Plan
from .state import Finished, Move, SearchState


def is_eos(state: SearchState, tokens: Int[Array, "batch count"]) -> Bool[Array, "batch count"]:
    return (tokens[:, :, None] == state.settings.eos_token_ids[:, None, :]).any(axis=2)


def cut_reason(state: SearchState) -> Int[Array, "batch 1"]:
    """The finish reason of a sequence that is cut off after this step."""
    by_model = (state.step + 1 >= state.limit) & (state.limit < state.settings.limit(state.prefix_length))
    return jnp.where(by_model, CONTEXT, LENGTH)[:, None]


def ending(
    plan: Plan,
    state: SearchState,
    move: Move,
    stopped: Bool[Array, "batch count"] | bool,
    real: Bool[Array, "batch count"],
) -> Int[Array, "batch count"]:
    """The finish reason of the sequence that each `real` move makes, or EMPTY if it goes on."""
    length = (state.step + 1)[:, None]
    eos = is_eos(state, move.token)
    # If the limit forced the EOS, the text was cut.
    chosen_eos = eos & (length < state.settings.limit(state.prefix_length)[:, None]) if plan.forces_eos else eos
    by_length = jnp.where(length < state.limit[:, None], EMPTY, cut_reason(state))
    reason = jnp.where(chosen_eos, EOS, jnp.where(stopped, STOP, by_length))
    # A constraint allows EOS only once it is met, but nothing keeps the other endings from coming too soon.
    abrupt = real & (reason != EMPTY) & ~eos
    return jnp.where(abrupt & ~meets(plan, state, move, abrupt), DEAD_END, reason).astype(jnp.int32)


def unfinished(plan: Plan, state: SearchState, reason: Int[Array, "batch #beams"] | int) -> Finished:
    """The live beams as results, without a further token."""
    live = state.sums > -jnp.inf
    return Finished(
        score=plan.strategy.final_scores(state, state.sums, state.step),
        length=jnp.where(live, state.step[:, None], 0),
        reason=jnp.where(live, reason, EMPTY),
        last=state.last,
    )


def failure(plan: Plan, state: SearchState, broken: Bool[Array, "batch #beams"]) -> Finished:
    """The live beams as the results of a step that met a NaN or, where not `broken`, had no token to take."""
    return unfinished(plan, state, jnp.where(broken, NAN, DEAD_END))


def as_finished(
    plan: Plan, state: SearchState, sums: Array, reason: Int[Array, "batch #count"], move: Move
) -> Finished:
    """The sequences that end with these moves. One whose reason is EMPTY, or whose sum is -inf, is an empty result."""
    length = state.step + 1
    real = (reason != EMPTY) & (sums > -jnp.inf)
    return Finished(
        score=jnp.where(real, plan.strategy.final_scores(state, sums, length), -jnp.inf),
        length=jnp.where(real, length[:, None], 0),
        reason=jnp.where(real, reason, EMPTY).astype(jnp.int32),
        last=move,
    )
