"""Why a sequence ends, and what it then scores."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .hypotheses import CONTEXT, EMPTY, EOS, LENGTH, STOP
from .plan import Plan
from .state import Finished, SearchState


def ending(
    plan: Plan,
    state: SearchState,
    tokens: Int[Array, "batch count"],
    stopped: Bool[Array, "batch count"] | bool = False,
) -> Int[Array, "batch count"]:
    """The finish reason of a sequence that takes each token now; EMPTY if it would go on."""
    length, wanted = state.step + 1, state.settings.limit(state.prefix_length)
    eos = (tokens[:, :, None] == state.settings.eos_token_ids[:, None, :]).any(axis=2)
    if plan.search.forced_eos_token_id not in (None, ()):
        # The limit forced it, so the text was cut.
        eos &= (length < wanted)[:, None]
    cut = jnp.where(length < state.limit, EMPTY, jnp.where(state.limit < wanted, CONTEXT, LENGTH))
    return jnp.where(eos, EOS, jnp.where(stopped, STOP, cut[:, None]))


def penalized(
    plan: Plan, state: SearchState, sums: Float[Array, "batch count"], length: Int[Array, " batch"]
) -> Float[Array, "batch count"]:
    """The sums under the length penalty, whose exponent is 0 outside beam search."""
    base = (5 + length) / 6 if getattr(plan.search, "length_penalty_form", None) == "gnmt" else jnp.maximum(length, 1)
    return sums / (base.astype(jnp.float32) ** state.settings.length_penalty)[:, None]


def unfinished(plan: Plan, state: SearchState, reason: Int[Array, "batch #beams"] | int) -> Finished:
    """The live beams as results, without a further token."""
    live = state.sums > -jnp.inf
    score = penalized(plan, state, state.sums, state.step)
    return Finished(score, jnp.where(live, state.step[:, None], 0), jnp.where(live, reason, EMPTY), state.last)
