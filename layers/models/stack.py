"""The one stack under encoders and decoders: embeddings, positions, blocks and a final norm."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from ...configs.masks import Bidirectional, Causal
from ...configs.models import DecoderConfig, StackConfig, TokenStackConfig
from ...configs.positions import LearnedPositions, RelativePositions, RotaryPositions
from ..block import Block
from ..checks import refuse
from ..configured import Configured
from ..norms import build_norm
from ..positions import relative_bias
from ..protocol import LayerContext, LayerSite
from ..tokens import Tokens
from ..weights.linear import dropout
from ..weights.matrix import Matrix, normal

# Blocks of one shape are then traced once, not once each.
_step_block = jax.jit(Block.__call__)

# The users of dropout, by the number that each folds into the key.
_EMBEDDING_DROPOUT = 0
_OUTPUT_DROPOUT = 1
_FIRST_BLOCK_DROPOUT = 2


def _embedding_gain(config: StackConfig) -> float:
    """A tied table starts at the size that gives logits of unit variance, unless its own variance would exceed 1."""
    if isinstance(config, DecoderConfig) and config.tie_embeddings:
        return min(1 / config.output_scale, config.dim**0.5)
    return 1.0


class Stack(Configured):
    """Positions, blocks and a final norm, over the features that a subclass makes of its input."""

    def __init__(self, config: StackConfig, *, rngs: nnx.Rngs, dtype: DTypeLike) -> None:
        self.config = config
        self.causal = isinstance(config, DecoderConfig)
        dim = config.dim
        init = {"rngs": rngs, "dtype": dtype}
        gain = _embedding_gain(config)
        if isinstance(config.positions, LearnedPositions):
            rows = config.positions.offset + (config.max_positions or 0)
            self.positions = nnx.Param(normal(rngs, rows, dim, dtype, gain * config.embedding_scale))
        elif isinstance(config.positions, RelativePositions):
            self.positions = nnx.Param(normal(rngs, config.positions.num_buckets, config.num_heads, dtype))
        self.embedding_norm = None if config.embedding_norm is None else build_norm(config.embedding_norm, dim, **init)
        mask = Causal() if self.causal else Bidirectional()
        site = LayerSite(dim=dim, num_heads=config.num_heads, default_mask=mask, **init)
        self.blocks = nnx.List([Block(config.block_at(layer), site) for layer in range(config.num_layers)])
        self.final_norm = None if config.final_norm is None else build_norm(config.final_norm, dim, **init)

    def transform_features(
        self,
        embedded: Float[Array, "batch length dim"],
        faults: Bool[Array, "batch length"],
        context: LayerContext,
        states: Sequence[Any] | None = None,
    ) -> tuple[Float[Array, "batch length dim"], tuple[Any, ...]]:
        """The final features, and each block's new state."""
        x = self._first_input(embedded, faults, context)
        context = self._with_positions(context)
        updated = []
        for index, block in enumerate(self.blocks):
            with jax.named_scope(f"block_{index}"):
                if states is None:
                    x, _ = block(x, None, context.fold_in(_FIRST_BLOCK_DROPOUT + index))
                else:
                    x, state = _step_block(block, x, states[index], context)
                    updated.append(state)
        if self.final_norm is not None:
            x = self.final_norm(x)
        return dropout(x, self.config.output_dropout, context.fold_in(_OUTPUT_DROPOUT).dropout_key), tuple(updated)

    def _first_input(
        self, embedded: Float[Array, "batch length dim"], faults: Bool[Array, "batch length"], context: LayerContext
    ) -> Float[Array, "batch length dim"]:
        """The first block's input, from features that are zero under padding and NaN at a fault."""
        config = self.config
        x = embedded * config.embedding_scale
        if isinstance(config.positions, LearnedPositions):
            x += jnp.take(self.positions[...], context.tokens.position + config.positions.offset, axis=0, mode="clip")
        x = jnp.where(context.tokens.real[:, :, None], x, 0)
        # Nothing can raise under jit, and a clamped index would pass for a result.
        x = jnp.where(faults[:, :, None], jnp.nan, x)
        if self.embedding_norm is not None:
            x = self.embedding_norm(x)
        return dropout(x, config.embedding_dropout, context.fold_in(_EMBEDDING_DROPOUT).dropout_key)

    def _with_positions(self, context: LayerContext) -> LayerContext:
        """The context with the kinds of position that attention applies."""
        positions = self.config.positions
        if isinstance(positions, RelativePositions):
            return context.replace(relative_bias=relative_bias(self.positions[...], positions, not self.causal))
        if isinstance(positions, RotaryPositions):
            return context.replace(rotary=positions)
        return context


class TokenStack(Stack):
    """A stack that embeds token ids.

    With `own_embedding` False, the caller passes the table in, so that a shared table is one parameter.
    """

    def __init__(
        self, config: TokenStackConfig, *, rngs: nnx.Rngs, dtype: DTypeLike, own_embedding: bool = True
    ) -> None:
        gain = _embedding_gain(config)
        self.vocab_size = config.vocab_size
        self.embedding = Matrix(normal(rngs, config.vocab_size, config.dim, dtype, gain)) if own_embedding else None
        super().__init__(config, rngs=rngs, dtype=dtype)

    def faults(self, token_ids: Int[Array, "batch length"], tokens: Tokens) -> Bool[Array, "batch length"]:
        """The real tokens that the model cannot take. Raises if they are concrete."""
        real = tokens.real
        size = self.vocab_size
        faults = real & ((token_ids < 0) | (token_ids >= size))
        refuse(faults, f"row {{row}} has the token id {{value}}, but ids run from 0 to {size - 1}", token_ids)
        limit = self.config.max_positions
        if limit is not None:
            beyond = real & (tokens.position >= limit)
            message = f"row {{row}} reaches position {{value}}, but the model has {limit} positions"
            refuse(beyond, message, tokens.position)
            faults |= beyond
        return faults

    def transform(
        self,
        token_ids: Int[Array, "batch length"],
        faults: Bool[Array, "batch length"],
        context: LayerContext,
        states: Sequence[Any] | None = None,
        embedding: Matrix | None = None,
    ) -> tuple[Float[Array, "batch length dim"], tuple[Any, ...]]:
        """The final features, and each block's new state. They are NaN at a fault."""
        table = self.embedding if embedding is None else embedding
        assert table is not None
        return self.transform_features(table.rows(token_ids), faults, context, states)
