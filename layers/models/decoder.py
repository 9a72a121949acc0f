"""The decoder: training, prefill and stepping through the same layers."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from ...configs.masks import MaskFunction, PrefixLM
from ...configs.models import DecoderConfig
from ..attention import observed
from ..cache.source import SourceState, checked_biases
from ..cache.states import DecoderStates, key_value_caches
from ..checks import Unchecked, as_token_ids, concrete, row_lengths
from ..kernels.precision import full_float32
from ..protocol import LayerContext, StateSpec
from ..tokens import Tokens
from ..weights.matrix import Matrix, normal
from .feeding import NO_CROSS_ATTENTION, Feed, checked_feed, feed_at_once, feed_in_chunks
from .stack import TokenStack

PREFILL_CHUNK = 256


class _CrossInputs(NamedTuple):
    """The checked inputs of cross-attention. `data` is zero under padding."""

    data: Float[Array, "batch source dim"]
    source: SourceState


class Decoder(TokenStack):
    """A decoder-only model or, with `block.cross_attention`, the second half of an encoder-decoder.

    Rows are right-padded, and only `lengths` or `segment_ids` say where: token values never do.
    """

    config: DecoderConfig
    # A search then feeds no token to the rows that it has no use for.
    skips_idle_rows = True

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32) -> None:
        super().__init__(config, rngs=rngs, dtype=dtype)
        gain = 1 / config.output_scale
        self.head = None if config.tie_embeddings else Matrix(normal(rngs, config.vocab_size, config.dim, dtype, gain))
        self.logit_bias = nnx.Param(jnp.zeros(config.vocab_size, dtype)) if config.logit_bias else None

    def __call__(
        self,
        token_ids: Int[ArrayLike, "batch length"] | Unchecked,
        *,
        lengths: Int[ArrayLike, " batch"] | Unchecked | None = None,
        segment_ids: Int[ArrayLike, "batch length"] | Unchecked | None = None,
        prefix_lengths: Int[ArrayLike, " batch"] | Int[ArrayLike, "batch length"] | Unchecked | None = None,
        cross_attention_data: Float[ArrayLike, "batch source dim"] | Unchecked | None = None,
        cross_attention_lengths: Int[ArrayLike, " batch"] | Unchecked | None = None,
        cross_attention_segment_ids: Int[ArrayLike, "batch source"] | Unchecked | None = None,
        cross_attention_logit_biases: Float[ArrayLike, "batch #heads #target source"] | Unchecked | None = None,
        dropout_key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch length vocab"]:
        """The logits of a full pass. Dropout acts only when there is a `dropout_key`."""
        token_ids = as_token_ids(token_ids)
        batch, length = token_ids.shape
        if prefix_lengths is not None and not self._reads_prefix_lengths():
            raise ValueError("no layer reads prefix_lengths; set block.attention.mask=PrefixLM()")
        tokens = Tokens.of(batch, length, lengths=lengths, segment_ids=segment_ids, prefix_lengths=prefix_lengths)
        context = LayerContext(tokens=tokens, dropout_key=dropout_key)
        cross = self._cross_inputs(
            batch,
            data=cross_attention_data,
            biases=cross_attention_logit_biases,
            lengths=cross_attention_lengths,
            segment_ids=cross_attention_segment_ids,
        )
        if cross is not None:
            if (segment_ids is None) != (cross_attention_segment_ids is None):
                raise ValueError("packed rows need segment ids for both the target and the source")
            bias = cross.source.bias_of_full_pass(length)
            context = context.replace(source=cross.source.tokens, source_data=cross.data, source_bias=bias)
        features, _ = self.transform(token_ids, self.faults(token_ids, tokens), context)
        return self.to_logits(features, tokens.real)

    @full_float32()
    def init_states(
        self,
        batch_size: int,
        max_sequence_length: int,
        *,
        prompt_capacity: int | None = None,
        cross_attention_data: Float[ArrayLike, "batch source dim"] | Unchecked | None = None,
        cross_attention_lengths: Int[ArrayLike, " batch"] | Unchecked | None = None,
        cross_attention_logit_biases: Float[ArrayLike, "batch #heads #target source"] | Unchecked | None = None,
    ) -> DecoderStates:
        """Empty states for rows that will be fed `max_sequence_length` tokens at most, a search's included.

        A search brings its own cells, so `prompt_capacity`, the most tokens fed before one, can save memory and time.
        """
        capacity = max_sequence_length if prompt_capacity is None else prompt_capacity
        if not 0 <= capacity <= max_sequence_length:
            raise ValueError(
                f"need 0 <= prompt_capacity <= max_sequence_length, got {capacity} and {max_sequence_length}"
            )
        cross = self._cross_inputs(
            batch_size, data=cross_attention_data, biases=cross_attention_logit_biases, lengths=cross_attention_lengths
        )
        limit = min(max_sequence_length, self.config.max_positions or max_sequence_length)
        spec = StateSpec(
            batch_size=batch_size,
            max_sequence_length=limit,
            prompt_capacity=min(capacity, limit),
            source=None if cross is None else cross.source.tokens,
            source_data=None if cross is None else cross.data,
        )
        layers = tuple(block.init_states(spec) for block in self.blocks)
        return DecoderStates(
            time_step=jnp.zeros(batch_size, jnp.int32),
            max_length=jnp.full(batch_size, limit, jnp.int32),
            tables={cache.window or 0: cache.empty_table() for cache in key_value_caches(layers)},
            layers=layers,
            source=None if cross is None else cross.source,
        )

    @full_float32()
    def extend_step(
        self,
        states: DecoderStates,
        token_ids: Int[ArrayLike, "rows length"] | Unchecked,
        *,
        lengths: Int[ArrayLike, " rows"] | Unchecked | None = None,
        cross_attention_logit_biases: Float[ArrayLike, "rows #heads #length source"] | Unchecked | None = None,
    ) -> tuple[DecoderStates, Float[Array, "rows length vocab"]]:
        """Feeds each row's first `lengths` tokens, from that row's own time step on.

        `cross_attention_logit_biases` serves this call only, and adds to any table that `init_states` was given. In a
        search, it has a row for each beam.
        """
        feed = checked_feed(self, states, token_ids, lengths, cross_attention_logit_biases)
        return _extend_step(self, states, feed)

    @full_float32()
    def observe_step(
        self,
        states: DecoderStates,
        token_ids: Int[ArrayLike, "rows 1"] | Unchecked,
        *,
        cross_attention_logit_biases: Float[ArrayLike, "rows #heads 1 source"] | Unchecked | None = None,
    ) -> tuple[DecoderStates, Float[Array, "rows 1 vocab"], dict[str, Array]]:
        """`extend_step` for one token a row, with what attention observed. See `observed.collect`."""
        feed = checked_feed(self, states, token_ids, source_biases=cross_attention_logit_biases)
        if feed.token_ids.shape[1] != 1:
            raise ValueError(f"observe_step takes 1 token a row, got {feed.token_ids.shape[1]}")
        states, logits = _extend_step(self, states, feed, observing=True)
        layers, attention = observed.collect(states.layers)
        return states.replace(layers=layers), logits, attention

    @full_float32()
    def prefill_states(
        self,
        token_ids: Int[ArrayLike, "batch length"] | Unchecked,
        *,
        max_sequence_length: int,
        lengths: Int[ArrayLike, " batch"] | Unchecked | None = None,
        chunk_size: int = PREFILL_CHUNK,
        **init_options: Any,
    ) -> DecoderStates:
        """`init_states`, which takes the other options, and then the tokens in chunks. It computes no logits."""
        if chunk_size < 1:
            raise ValueError(f"chunk_size must be at least 1, got {chunk_size}")
        token_ids = as_token_ids(token_ids)
        batch, length = token_ids.shape
        states = self.init_states(batch, max_sequence_length, **init_options)
        if not length:
            return states
        known = concrete(token_ids)
        if states.looks_ahead:
            chunk_size = length
        elif known is not None and concrete(states.time_step) is not None:
            # Outside jit, each width would compile a program of its own.
            lengths = row_lengths(lengths, batch, length)
            capacity = init_options.get("prompt_capacity")
            width = min(max_sequence_length if capacity is None else capacity, int(states.max_length[0]))
            token_ids = np.pad(known, ((0, 0), (0, max(width - length, 0))))
        return feed_in_chunks(self, states, checked_feed(self, states, token_ids, lengths), chunk_size=chunk_size)

    def to_logits(
        self, features: Float[Array, "batch length dim"], used: Bool[Array, "batch length"] | None = None
    ) -> Float[Array, "batch length vocab"]:
        """The output head's logits for the stack's final features. Those that are not `used` mean nothing."""
        head = self.embedding if self.head is None else self.head
        assert head is not None
        logits = head.project(features * self.config.output_scale, used)
        return logits if self.logit_bias is None else logits + self.logit_bias[...][None, None]

    def _reads_prefix_lengths(self) -> bool:
        return any(mask == PrefixLM() or isinstance(mask, MaskFunction) for mask in self.config.mask_parts())

    def _cross_inputs(
        self, batch: int, *, data: Any, biases: Any, lengths: Any, segment_ids: Any = None
    ) -> _CrossInputs | None:
        """A caller's cross-attention arguments, checked. None for a decoder that has no cross-attention."""
        config = self.config
        if config.block.cross_attention is None:
            if any(argument is not None for argument in (data, biases, lengths, segment_ids)):
                raise ValueError(NO_CROSS_ATTENTION)
            return None
        data = None if data is None else jnp.asarray(data)
        if data is None or data.ndim != 3 or len(data) != batch or data.shape[2] != config.dim:
            found = None if data is None else list(data.shape)
            raise ValueError(f"this decoder needs cross_attention_data [{batch}, source, {config.dim}], got {found}")
        size = data.shape[1]
        if biases is not None:
            biases = checked_biases(biases, rows=batch, heads=config.num_heads, source=size)
        tokens = Tokens.of(batch, size, lengths=lengths, segment_ids=segment_ids)
        # A weight of 0 does not hide a NaN under padding.
        return _CrossInputs(jnp.where(tokens.real[:, :, None], data, 0), SourceState(tokens, biases))


@functools.partial(jax.jit, static_argnames="observing")
def _extend_step(
    decoder: Decoder, states: DecoderStates, feed: Feed, observing: bool = False
) -> tuple[DecoderStates, Float[Array, "rows length vocab"]]:
    states, features = feed_at_once(decoder, states, feed, observing)
    real = jnp.arange(features.shape[1])[None] < feed.lengths[:, None]
    return states, decoder.to_logits(features, real | feed.faults)
