"""The decoder: training, prefill and stepping through the same layers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from ...configs.masks import MaskFunction, PrefixLM
from ...configs.models import DecoderConfig
from ..attention import observed
from ..attention.biases import DenseBias
from ..cache.states import DecoderStates, Source, key_value_caches
from ..checks import as_token_ids, concrete, row_lengths
from ..protocol import LayerContext, StateSpec
from ..tokens import Tokens
from ..weights.matrix import matrix, normal
from .stack import Stack

PREFILL_CHUNK = 256


class Decoder(Stack):
    """A decoder-only model or, with `block.cross_attention`, the second half of an encoder-decoder.

    Rows are right-padded, and only `lengths` or `segment_ids` say where: token values never do.
    """

    config: DecoderConfig

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32) -> None:
        super().__init__(config, rngs=rngs, dtype=dtype)
        self.head = (
            None
            if config.tie_embeddings
            else matrix(normal(rngs, config.vocab_size, config.dim, dtype, 1 / config.output_scale))
        )
        self.logit_bias = nnx.Param(jnp.zeros(config.vocab_size, dtype)) if config.logit_bias else None

    def __call__(
        self,
        token_ids: Int[ArrayLike, "batch length"],
        *,
        lengths: Int[ArrayLike, " batch"] | None = None,
        segment_ids: Int[ArrayLike, "batch length"] | None = None,
        prefix_lengths: Int[ArrayLike, " batch"] | Int[ArrayLike, "batch length"] | None = None,
        cross_attention_data: Float[ArrayLike, "batch source dim"] | None = None,
        cross_attention_lengths: Int[ArrayLike, " batch"] | None = None,
        cross_attention_segment_ids: Int[ArrayLike, "batch source"] | None = None,
        cross_attention_logit_biases: Float[ArrayLike, "batch #heads #length source"] | None = None,
        dropout_key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch length vocab"]:
        """The logits of a full pass. Dropout acts only when there is a `dropout_key`."""
        token_ids = as_token_ids(token_ids)
        batch, length = token_ids.shape
        readers = [mask for mask in self.config.mask_parts() if mask == PrefixLM() or isinstance(mask, MaskFunction)]
        if prefix_lengths is not None and not readers:
            raise ValueError("no layer reads prefix_lengths; set block.attention.mask=PrefixLM()")
        tokens = Tokens.of(batch, length, lengths=lengths, segment_ids=segment_ids, prefix_lengths=prefix_lengths)
        context = LayerContext(tokens=tokens, dropout_key=dropout_key)
        data, source = self._source(
            batch,
            cross_attention_data,
            cross_attention_logit_biases,
            cross_attention_lengths,
            cross_attention_segment_ids,
        )
        if source is not None:
            if (segment_ids is None) != (cross_attention_segment_ids is None):
                raise ValueError("packed rows need segment ids for both the target and the source")
            if (source.bias_rows or length) < length:
                raise ValueError(f"cross_attention_logit_biases has {source.bias_rows} rows for {length} tokens")
            bias = None if source.biases is None else DenseBias(source.biases[:, :, :length])
            context = context.replace(source=source.tokens, source_data=data, source_bias=bias)
        return self._logits(self.transform(token_ids, self.faults(token_ids, tokens), context)[0])

    def init_states(
        self,
        batch_size: int,
        max_sequence_length: int,
        *,
        prompt_capacity: int | None = None,
        cross_attention_data: Float[ArrayLike, "batch source dim"] | None = None,
        cross_attention_lengths: Int[ArrayLike, " batch"] | None = None,
        cross_attention_logit_biases: Float[ArrayLike, "batch #heads #target source"] | None = None,
    ) -> DecoderStates:
        """Empty states for rows that will be fed `max_sequence_length` tokens at most, a search's included.

        A search brings its own slots, so `prompt_capacity`, the most tokens fed before one, can save memory and time.
        """
        capacity = max_sequence_length if prompt_capacity is None else prompt_capacity
        if not 0 <= capacity <= max_sequence_length:
            raise ValueError(
                f"need 0 <= prompt_capacity <= max_sequence_length, got {capacity} and {max_sequence_length}"
            )
        data, source = self._source(
            batch_size, cross_attention_data, cross_attention_logit_biases, cross_attention_lengths
        )
        limit = min(max_sequence_length, self.config.max_positions or max_sequence_length)
        spec = StateSpec(
            batch_size=batch_size, max_sequence_length=limit, prompt_capacity=min(capacity, limit), source_data=data
        )
        layers = tuple(block.init_states(spec) for block in self.blocks)
        return DecoderStates(
            time_step=jnp.zeros(batch_size, jnp.int32),
            max_length=jnp.full(batch_size, limit, jnp.int32),
            tables={cache.window or 0: cache.empty_table() for cache in key_value_caches(layers)},
            layers=layers,
            source=source,
        )

    def extend_step(
        self,
        states: DecoderStates,
        token_ids: Int[ArrayLike, "batch length"],
        *,
        lengths: Int[ArrayLike, " batch"] | None = None,
    ) -> tuple[DecoderStates, Float[Array, "batch length vocab"]]:
        """Feeds each row's first `lengths` tokens, from that row's own time step on."""
        return _extend_step(self, states, *self._checked(states, token_ids, lengths))

    def observe_step(
        self, states: DecoderStates, token_ids: Int[ArrayLike, "batch 1"]
    ) -> tuple[DecoderStates, Float[Array, "batch 1 vocab"], dict[str, Array]]:
        """`extend_step` for one token a row, with the scores that attention gave. See `observed.collect`."""
        checked = self._checked(states, token_ids, None)
        if checked[0].shape[1] != 1:
            raise ValueError(f"observe_step takes 1 token a row, got {checked[0].shape[1]}")
        states, logits = _extend_step(self, states, *checked, observing=True)
        layers, attention = observed.collect(states.layers)
        return states.replace(layers=layers), logits, attention

    def prefill_states(
        self,
        token_ids: Int[ArrayLike, "batch length"],
        *,
        max_sequence_length: int,
        lengths: Int[ArrayLike, " batch"] | None = None,
        chunk_size: int = PREFILL_CHUNK,
        **init_options: Any,
    ) -> DecoderStates:
        """`init_states`, which takes the other options, and then the tokens in chunks. It computes no logits."""
        if chunk_size < 1:
            raise ValueError(f"chunk_size must be at least 1, got {chunk_size}")
        token_ids = as_token_ids(token_ids)
        states = self.init_states(len(token_ids), max_sequence_length, **init_options)
        if not token_ids.shape[1]:
            return states
        if states.looks_ahead:
            chunk_size = token_ids.shape[1]
        elif concrete(states.time_step) is not None and (known := concrete(token_ids)) is not None:
            # Outside jit, each width would compile a program of its own.
            lengths, capacity = row_lengths(lengths, *known.shape), init_options.get("prompt_capacity")
            width = min(max_sequence_length if capacity is None else capacity, int(states.max_length[0]))
            token_ids = np.pad(known, ((0, 0), (0, max(width - known.shape[1], 0))))
        return _prefill(self, states, *self._checked(states, token_ids, lengths), chunk_size=chunk_size)

    def _checked(self, states: DecoderStates, token_ids: Any, lengths: Any) -> tuple[Array, Array, Array]:
        """Ids, lengths and faults. This runs outside our own jit, so that concrete faults raise."""
        token_ids = as_token_ids(token_ids)
        if len(token_ids) != len(states.time_step) or not token_ids.shape[1]:
            raise ValueError(
                f"the states take {len(states.time_step)} rows of tokens, got shape {list(token_ids.shape)}"
            )
        lengths = row_lengths(lengths, *token_ids.shape)
        tokens = Tokens.of(*token_ids.shape, lengths=lengths, offset=states.time_step)
        impossible = (lengths < 0) | (lengths > token_ids.shape[1])
        return token_ids, lengths, self.faults(token_ids, tokens) | (states.faults(lengths) | impossible)[:, None]

    def _source(
        self, batch: int, data: Any, biases: Any, lengths: Any, segment_ids: Any = None
    ) -> tuple[Any, Source | None]:
        if self.config.block.cross_attention is None:
            if any(argument is not None for argument in (data, biases, lengths, segment_ids)):
                raise ValueError("this decoder has no cross-attention; set block.cross_attention in its config")
            return None, None
        data = None if data is None else jnp.asarray(data)
        if data is None or data.ndim != 3 or (len(data), data.shape[2]) != (batch, self.config.dim):
            found = None if data is None else list(data.shape)
            raise ValueError(
                f"this decoder needs cross_attention_data [{batch}, source, {self.config.dim}], got {found}"
            )
        size, heads = data.shape[1], self.config.num_heads
        if biases is not None:
            biases = jnp.asarray(biases)
            if biases.ndim != 4 or (len(biases), biases.shape[3]) != (batch, size) or biases.shape[1] not in (1, heads):
                raise ValueError(
                    f"cross_attention_logit_biases must be [{batch}, {heads} or 1, target or 1, {size}], "
                    f"got {list(biases.shape)}"
                )
        tokens = Tokens.of(batch, size, lengths=lengths, segment_ids=segment_ids)
        # A weight of 0 does not hide a NaN under padding.
        return jnp.where(tokens.segment[:, :, None] != 0, data, 0), Source(tokens, biases)

    def _advance(
        self,
        states: DecoderStates,
        token_ids: Int[Array, "batch length"],
        lengths: Int[Array, " batch"],
        faults: Bool[Array, "batch length"],
        observing: bool = False,
    ) -> tuple[DecoderStates, Float[Array, "batch length dim"]]:
        # For PrefixLM(), the prefix is whatever the first call feeds.
        prefix = jnp.where(states.time_step == 0, lengths, 0)
        tokens = Tokens.of(*token_ids.shape, lengths=lengths, offset=states.time_step, prefix_lengths=prefix)
        tables, placements = {}, {}
        for window, table in states.tables.items():
            tables[window], placements[window] = table.place(tokens)
        context = LayerContext(tokens=tokens, placements=placements, observing=observing)
        if states.source is not None:
            context = context.replace(source=states.source.tokens, source_bias=states.source.bias_at(tokens))
        features, layers = self.transform(token_ids, faults, context, states.layers)
        return states.replace(time_step=states.time_step + lengths, tables=tables, layers=layers), features

    def _logits(self, features: Float[Array, "batch length dim"]) -> Float[Array, "batch length vocab"]:
        head = self.embedding if self.head is None else self.head
        assert head is not None
        logits = head.project(features * self.config.output_scale)
        return logits if self.logit_bias is None else logits + self.logit_bias[...][None, None]


@functools.partial(jax.jit, static_argnames="observing")
def _extend_step(
    decoder: Decoder, states: DecoderStates, token_ids: Array, lengths: Array, faults: Array, observing: bool = False
) -> tuple[DecoderStates, Array]:
    states, features = decoder._advance(states, token_ids, lengths, faults, observing)
    return states, decoder._logits(features)


@functools.partial(jax.jit, static_argnames="chunk_size")
def _prefill(
    decoder: Decoder, states: DecoderStates, token_ids: Array, lengths: Array, faults: Array, chunk_size: int
) -> DecoderStates:
    width = token_ids.shape[1]
    if width <= chunk_size:
        return decoder._advance(states, token_ids, lengths, faults)[0]
    padded = [jnp.pad(array, ((0, 0), (0, -width % chunk_size))) for array in (token_ids, faults)]

    def feed(chunk: Int[Array, ""], states: DecoderStates) -> DecoderStates:
        ids, faults = (jax.lax.dynamic_slice_in_dim(array, chunk * chunk_size, chunk_size, 1) for array in padded)
        return decoder._advance(states, ids, jnp.clip(lengths - chunk * chunk_size, 0, chunk_size), faults)[0]

    # The count follows the data, so padding costs nothing and one program serves every length.
    return jax.lax.fori_loop(0, -(-jnp.minimum(lengths.max(), width) // chunk_size), feed, states)
