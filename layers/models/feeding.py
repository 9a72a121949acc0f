"""Feeds tokens through a stack and into its cached states, at once or in chunks."""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ..cache.source import checked_biases
from ..cache.states import DecoderStates
from ..checks import Unchecked, as_token_ids, row_lengths
from ..protocol import LayerContext
from ..tokens import Tokens
from .stack import TokenStack

NO_CROSS_ATTENTION = "this decoder has no cross-attention; set block.cross_attention in its config"


class Feed(struct.PyTreeNode):
    """One call's checked inputs.

    Attributes:
        faults: The tokens that the model or its states cannot take. Their rows' features become NaN.
        source_biases: This call's own cross-attention biases.
    """

    token_ids: Int[Array, "rows length"]
    lengths: Int[Array, " rows"]
    faults: Bool[Array, "rows length"]
    source_biases: Float[Array, "rows #heads #length source"] | None = None


def checked_feed(
    stack: TokenStack,
    states: DecoderStates,
    token_ids: Int[ArrayLike, "rows length"] | Unchecked,
    lengths: Int[ArrayLike, " rows"] | Unchecked | None = None,
    source_biases: Float[ArrayLike, "rows #heads #length source"] | Unchecked | None = None,
) -> Feed:
    """A caller's inputs as a `Feed`. Call this outside our own jit, so that concrete faults raise."""
    token_ids = as_token_ids(token_ids)
    rows, length = token_ids.shape
    if rows != len(states.time_step) or not length:
        raise ValueError(f"the states take {len(states.time_step)} rows of tokens, got shape {list(token_ids.shape)}")
    lengths = row_lengths(lengths, rows, length)
    biases = None
    if source_biases is not None:
        if states.source is None:
            raise ValueError(NO_CROSS_ATTENTION)
        source = states.source.tokens.position.shape[1]
        biases = checked_biases(source_biases, rows=rows, heads=stack.config.num_heads, source=source, length=length)
    tokens = Tokens.of(rows, length, lengths=lengths, offset=states.time_step)
    impossible = (lengths < 0) | (lengths > length)
    faults = stack.faults(token_ids, tokens) | (states.faults(lengths) | impossible)[:, None]
    return Feed(token_ids=token_ids, lengths=lengths, faults=faults, source_biases=biases)


def feed_at_once(
    stack: TokenStack, states: DecoderStates, feed: Feed, observing: bool = False
) -> tuple[DecoderStates, Float[Array, "rows length dim"]]:
    """The states with the tokens in them, and the tokens' final features."""
    # For PrefixLM(), the prefix is whatever the first call feeds.
    prefix = jnp.where(states.time_step == 0, feed.lengths, 0)
    tokens = Tokens.of(*feed.token_ids.shape, lengths=feed.lengths, offset=states.time_step, prefix_lengths=prefix)
    tables = {}
    placements = {}
    for window, table in states.tables.items():
        tables[window], placements[window] = table.place(tokens)
    context = LayerContext(tokens=tokens, placements=placements, observing=observing)
    if states.source is not None:
        bias = states.source.bias_at(tokens, feed.source_biases)
        context = context.replace(source=states.source.tokens, source_bias=bias)
    features, layers = stack.transform(feed.token_ids, feed.faults, context, states.layers)
    return states.replace(time_step=states.time_step + feed.lengths, tables=tables, layers=layers), features


@functools.partial(jax.jit, static_argnames="chunk_size")
def feed_in_chunks(stack: TokenStack, states: DecoderStates, feed: Feed, chunk_size: int) -> DecoderStates:
    """The states with the tokens in them, which go in `chunk_size` at a time."""
    assert feed.source_biases is None
    width = feed.token_ids.shape[1]
    if width <= chunk_size:
        states, _ = feed_at_once(stack, states, feed)
        return states
    spare = ((0, 0), (0, -width % chunk_size))
    token_ids = jnp.pad(feed.token_ids, spare)
    faults = jnp.pad(feed.faults, spare)

    def feed_chunk(index: Int[Array, ""], states: DecoderStates) -> DecoderStates:
        start = index * chunk_size
        chunk = Feed(
            token_ids=jax.lax.dynamic_slice_in_dim(token_ids, start, chunk_size, 1),
            faults=jax.lax.dynamic_slice_in_dim(faults, start, chunk_size, 1),
            lengths=jnp.clip(feed.lengths - start, 0, chunk_size),
        )
        states, _ = feed_at_once(stack, states, chunk)
        return states

    # The count follows the data, so padding costs nothing and one program serves every length.
    chunks = -(-jnp.minimum(feed.lengths.max(), width) // chunk_size)
    return jax.lax.fori_loop(0, chunks, feed_chunk, states)
