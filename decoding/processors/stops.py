"""Stop rules: token sequences, and strings however the tokens cut them."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from ..vocabulary import Vocabulary
from .protocol import Context, Processor, Scores, completions

_FEWEST_STATES = 64


def ends_sequence(
    sequences: Int[Array, "words width"], tokens: Int[Array, "#rows count"], context: Context
) -> Bool[Array, "rows count"]:
    last, ready = completions(sequences, context)
    return ((tokens[:, :, None] == last[:, None]) & ready[:, None]).any(axis=2)


def _byte_automaton(strings: Sequence[bytes]) -> tuple[Int[np.ndarray, "states 256"], Bool[np.ndarray, " states"]]:
    """A state is the longest start of a string that the text ends with. Gives the moves, and where a string ends."""
    starts = sorted({string[:size] for string in strings for size in range(len(string) + 1)}, key=len)
    index = {start: state for state, start in enumerate(starts)}
    moves = np.zeros((len(starts), 256), np.int16)
    for state, start in enumerate(starts[1:], 1):
        moves[index[start[:-1]], start[-1]] = state
    for state, start in enumerate(starts[1:], 1):
        shorter = next(index[start[cut:]] for cut in range(1, len(start) + 1) if start[cut:] in index)
        moves[state] = np.where(moves[state] == 0, moves[shorter], moves[state])
    return moves, np.array([start.endswith(tuple(strings)) for start in starts])


def _token_automaton(strings: Sequence[bytes], spellings: Sequence[bytes]) -> Int[np.ndarray, "states vocab"]:
    """Twice the state after each token, plus 1 if a string ends within the token."""
    moves, complete = _byte_automaton(strings)
    states = np.repeat(np.arange(len(moves), dtype=np.int16)[None], len(spellings), axis=0)
    hits = np.zeros(states.shape, bool)
    tokens = range(len(spellings))
    offset = 0
    while tokens := [token for token in tokens if len(spellings[token]) > offset]:
        states[tokens] = moves[states[tokens], np.array([[spellings[token][offset]] for token in tokens])]
        hits[tokens] |= complete[states[tokens]]
        offset += 1
    return (2 * states + hits).T


@functools.lru_cache(maxsize=4)
def stop_table(strings: tuple[str, ...], vocabulary: Vocabulary) -> Int[np.ndarray, "states vocab"]:
    """The strings' automaton over tokens, with spare states, so that most lists of strings have one shape."""
    table = _token_automaton([string.encode() for string in strings], vocabulary.spellings)
    states = max(_FEWEST_STATES, 1 << (len(table) - 1).bit_length())
    return np.pad(table, ((0, states - len(table)), (0, 0)))


def stop_strings(table: Int[ArrayLike, "states vocab"]) -> Processor:
    """A stop rule for the token in which any of a `stop_table`'s strings ends."""
    table = jnp.asarray(table)

    def look_up(state: Array, tokens: Array) -> Array:
        # A model may have more ids than its tokenizer, and they add no text.
        known = (tokens >= 0) & (tokens < table.shape[1])
        return jnp.where(known, table[state, tokens], 2 * state).astype(jnp.int32)

    def init(context: Context) -> Array:
        # As in transformers, a string may start in the prefix. `update` reads its last token.
        recent = context.last_tokens(len(table))[:, :-1]
        start = jnp.zeros_like(context.step)
        return jax.lax.scan(lambda state, token: (look_up(state, token) // 2, None), start, recent.T)[0]

    def update(scores: Scores, state: Array, context: Context) -> tuple[Scores, Array]:
        return scores, look_up(state, context.last_tokens(1)[:, 0]) // 2

    return Processor(init=init, update=update, stops=lambda tokens, state, _: look_up(state[:, None], tokens) % 2 == 1)
