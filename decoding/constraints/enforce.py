"""Constraints in the loop: which tokens they allow, and whether a sequence meets them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from ..plan import Plan
from ..processors.protocol import Scores
from ..state import Move, SearchState, pick
from .automaton import bits_of, with_words
from .tables import Constraints


def start(plan: Plan, state: SearchState) -> SearchState:
    """A new search's state, with each row at the start of its constraint."""
    if plan.constraints is None:
        return state
    prefix = state.history[:, 0]
    padding = jnp.arange(prefix.shape[1])[None] >= state.prefix_length[:, None]
    silent = (prefix[:, :, None] == plan.constraints.silent_ids[None, None]).any(axis=2)
    opens = (padding | silent).all(axis=1)
    first = state.settings.constraint
    first = first.replace(
        node=jnp.where(opens, first.opening_node, first.node),
        grammar=jnp.where(opens, first.opening_grammar, first.grammar),
    )
    nodes = None if plan.constraints.automaton is None else jnp.broadcast_to(first.node[:, None], state.sums.shape)
    return state.replace(settings=state.settings.replace(constraint=first), nodes=nodes)


def _text_start(plan: Plan, state: SearchState) -> Int[Array, " batch"]:
    """Where the constrained text starts in each history: after the prefix, and after a forced first token."""
    return state.prefix_length + ((state.prefix_length == 1) & plan.forces_bos)


def _before_text(plan: Plan, state: SearchState) -> Bool[Array, " batch"]:
    return state.prefix_length + state.step < _text_start(plan, state)


def _grammar_bits(plan: Plan, constraints: Constraints, state: SearchState, ends: Array) -> UInt32[Array, "rows words"]:
    assert constraints.matchers is not None
    grammar = state.by_row(state.settings.constraint.grammar)
    rows = len(grammar)
    bits, complete = jax.pure_callback(
        constraints.matchers.allowed,
        (jax.ShapeDtypeStruct((rows, constraints.matchers.words), jnp.uint32), jax.ShapeDtypeStruct((rows,), bool)),
        constraints.grammars,
        jnp.where(state.live.reshape(-1), grammar, -1),
        jax.lax.collapse(state.history, 0, 2),
        state.by_row(_text_start(plan, state)),
        state.by_row(state.prefix_length + state.step),
        vmap_method="sequential",
    )
    bits = (with_words(bits, ends.shape[1]) & ~ends) | jnp.where(complete[:, None], ends, 0)
    return jnp.where(grammar[:, None] < 0, ~jnp.zeros_like(bits), bits)


def allowed(plan: Plan, state: SearchState, scores: Scores) -> Scores:
    """The scores, with -inf for each token that would break its row's constraint."""
    constraints = plan.constraints
    if constraints is None:
        return scores
    rows, vocab_size = scores.shape
    eos = state.by_row(state.settings.eos_token_ids)
    ends = bits_of(eos, eos >= 0, -(-vocab_size // 32))
    bits = ~jnp.zeros_like(ends)
    if constraints.automaton is not None and state.nodes is not None:
        room = state.limit - state.step - 1 - plan.forces_eos
        bits &= constraints.automaton.allowed(state.nodes.reshape(-1), ends, state.by_row(room))
    if constraints.grammars is not None:
        bits &= _grammar_bits(plan, constraints, state, ends)
    bits = jnp.where(state.by_row(_before_text(plan, state))[:, None], ~jnp.zeros_like(bits), bits)
    unpacked = (bits[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)[None, None]) & 1
    return jnp.where(unpacked.reshape(rows, -1)[:, :vocab_size] == 1, scores, -jnp.inf)


def nodes_after(plan: Plan, state: SearchState, move: Move) -> Int[Array, "batch count"] | None:
    """Where each move leads in the automaton, if there is one."""
    if plan.constraints is None or plan.constraints.automaton is None or state.nodes is None:
        return None
    nodes = pick(state.nodes, move.parent)
    return jnp.where(_before_text(plan, state)[:, None], nodes, plan.constraints.automaton.after(nodes, move.token))


def _completes_grammar(plan: Plan, constraints: Constraints, state: SearchState, move: Move, asked: Array) -> Array:
    assert constraints.matchers is not None
    complete = constraints.matchers.complete
    batch, count = asked.shape
    grammar = jnp.where(asked, state.settings.constraint.grammar[:, None], -1)

    def ask_the_host() -> Array:
        length = state.prefix_length + state.step
        tokens = pick(state.history, move.parent).at[jnp.arange(batch), :, length].set(move.token, mode="drop")
        return jax.pure_callback(
            complete,
            jax.ShapeDtypeStruct((asked.size,), bool),
            constraints.grammars,
            grammar.reshape(-1),
            jax.lax.collapse(tokens, 0, 2),
            jnp.repeat(_text_start(plan, state), count),
            jnp.repeat(length + 1, count),
            vmap_method="sequential",
        ).reshape(batch, count)

    return (grammar < 0) | jax.lax.cond((grammar >= 0).any(), ask_the_host, lambda: jnp.zeros_like(asked))


def meets(plan: Plan, state: SearchState, move: Move, asked: Bool[Array, "batch count"]) -> Bool[Array, "batch count"]:
    """Whether the constraint holds after each move. Only the answers that are `asked` for mean anything."""
    constraints = plan.constraints
    met = jnp.ones_like(asked)
    if constraints is not None and constraints.automaton is not None:
        met &= constraints.automaton.needed[nodes_after(plan, state, move)] == 0
    if constraints is not None and constraints.grammars is not None:
        met &= _completes_grammar(plan, constraints, state, move, asked)
    return met
