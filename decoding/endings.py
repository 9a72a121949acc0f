"""Why a sequence ends, and what it then scores."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .hypotheses import CONTEXT, DEAD_END, EMPTY, EOS, LENGTH, STOP
from .plan import Plan
from .processors.protocol import Scores
from .state import Finished, Move, SearchState, pick

_PENALTIES = {"power": lambda length, alpha: length**alpha, "gnmt": lambda length, alpha: ((5 + length) / 6) ** alpha}


def is_eos(state: SearchState, tokens: Int[Array, "batch count"]) -> Bool[Array, "batch count"]:
    return (tokens[:, :, None] == state.settings.eos_token_ids[:, None, :]).any(axis=2)


def _forces_eos(plan: Plan) -> bool:
    return plan.search.forced_eos_token_id not in (None, ())


def cut_reason(state: SearchState) -> Int[Array, "batch 1"]:
    """That of a sequence which goes no further than this step."""
    by_model = (state.step + 1 >= state.limit) & (state.limit < state.settings.limit(state.prefix_length))
    return jnp.where(by_model, CONTEXT, LENGTH)[:, None]


def ending(
    plan: Plan,
    state: SearchState,
    tokens: Int[Array, "batch count"],
    stopped: Bool[Array, "batch count"] | bool,
    nodes: Int[Array, "batch count"] | None,
) -> Int[Array, "batch count"]:
    """The finish reason of a sequence at one of the automaton's `nodes` that takes each token; EMPTY if it goes on."""
    length, eos = (state.step + 1)[:, None], is_eos(state, tokens)
    # If the limit forced the EOS, the text was cut.
    own = eos & (length < state.settings.limit(state.prefix_length)[:, None]) if _forces_eos(plan) else eos
    reason = jnp.where(
        own, EOS, jnp.where(stopped, STOP, jnp.where(length < state.limit[:, None], EMPTY, cut_reason(state)))
    )
    return jnp.where((reason == EMPTY) | eos | meets(plan, nodes, tokens), reason, DEAD_END)


def meets(plan: Plan, nodes: Int[Array, "batch count"] | None, tokens: Int[Array, "batch count"]) -> Any:
    """Whether the constraint holds after each token."""
    return plan.automaton is None or nodes is None or plan.automaton.needed[plan.automaton.after(nodes, tokens)] == 0


def constrained(plan: Plan, state: SearchState, scores: Scores) -> Scores:
    if plan.automaton is None or state.nodes is None:
        return scores
    per_input = (state.settings.eos_token_ids, state.limit - state.step - 1 - _forces_eos(plan))
    eos, room = (jnp.repeat(array, plan.num_beams, axis=0) for array in per_input)
    allowed = plan.automaton.allow(scores, state.nodes.reshape(-1), eos, room)
    return jnp.where(jnp.repeat(_forces_bos(plan, state), plan.num_beams, axis=0), scores, allowed)


def _forces_bos(plan: Plan, state: SearchState) -> Bool[Array, "batch 1"]:
    """That token comes before the text which a constraint is about."""
    return (state.prefix_length + state.step == 1)[:, None] & (plan.search.forced_bos_token_id is not None)


def nodes_after(plan: Plan, state: SearchState, move: Move) -> Int[Array, "batch beams"] | None:
    if plan.automaton is None or state.nodes is None:
        return None
    return jnp.where(
        _forces_bos(plan, state), state.nodes, plan.automaton.after(pick(state.nodes, move.parent), move.token)
    )


def penalized(
    plan: Plan, state: SearchState, sums: Float[Array, "batch count"], length: Int[Array, " batch"]
) -> Float[Array, "batch count"]:
    """The sums under beam search's length penalty."""
    if not plan.is_beam_search:
        return sums
    form, length = plan.beam_search.length_penalty_form, jnp.maximum(length, 1)
    if plan.beam_search.rule == "axlearn":
        length += state.prefix_length - 1
    divisor = (form if callable(form) else _PENALTIES[form])(length.astype(jnp.float32), state.settings.length_penalty)
    return sums / jnp.broadcast_to(divisor, length.shape).astype(jnp.float32)[:, None]


def unfinished(plan: Plan, state: SearchState, reason: Int[Array, "batch #beams"] | int) -> Finished:
    """The live beams as results, without a further token."""
    live = state.sums > -jnp.inf
    score = penalized(plan, state, state.sums, state.step)
    return Finished(score, jnp.where(live, state.step[:, None], 0), jnp.where(live, reason, EMPTY), state.last)
