"""The one stack under encoders and decoders: embeddings, positions, blocks and a final norm."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from ...configs.masks import Bidirectional, Causal
from ...configs.models import DecoderConfig, StackConfig
from ...configs.positions import LearnedPositions, RelativePositions, RotaryPositions
from ..block import Block
from ..checks import refuse
from ..norms import build_norm
from ..positions import relative_bias
from ..protocol import LayerContext, LayerSite
from ..tokens import Tokens
from ..weights.linear import dropout
from ..weights.matrix import Matrix, matrix, normal

# Blocks of one shape are then traced once, not once each.
_step_block = jax.jit(Block.__call__)


class Stack(nnx.Module):
    """With `own_embedding` False, the caller passes the table in, so that a shared table is one parameter."""

    def __init__(self, config: StackConfig, *, rngs: nnx.Rngs, dtype: DTypeLike, own_embedding: bool = True) -> None:
        self.config, self.causal = config, isinstance(config, DecoderConfig)
        dim, positions = config.dim, config.positions
        # A tied table starts at the size that gives logits of unit variance, unless its own variance would exceed 1.
        gain = 1.0
        if isinstance(config, DecoderConfig) and config.tie_embeddings:
            gain = min(1 / config.output_scale, dim**0.5)
        self.embedding = matrix(normal(rngs, config.vocab_size, dim, dtype, gain)) if own_embedding else None
        if isinstance(positions, LearnedPositions):
            rows = positions.offset + (config.max_positions or 0)
            self.positions = nnx.Param(normal(rngs, rows, dim, dtype, gain * config.embedding_scale))
        elif isinstance(positions, RelativePositions):
            self.positions = nnx.Param(normal(rngs, positions.num_buckets, config.num_heads, dtype))
        self.embedding_norm = config.embedding_norm and build_norm(config.embedding_norm, dim, rngs=rngs, dtype=dtype)
        mask = Causal() if self.causal else Bidirectional()
        site = LayerSite(dim=dim, num_heads=config.num_heads, default_mask=mask, rngs=rngs, dtype=dtype)
        self.blocks = nnx.List([Block(config.block_at(layer), site) for layer in range(config.num_layers)])
        self.final_norm = config.final_norm and build_norm(config.final_norm, dim, rngs=rngs, dtype=dtype)

    def faults(self, token_ids: Int[Array, "batch length"], tokens: Tokens) -> Bool[Array, "batch length"]:
        """The real tokens that the model cannot take. Raises if they are concrete."""
        real, size, limit = tokens.segment != 0, self.config.vocab_size, self.config.max_positions
        faults = real & ((token_ids < 0) | (token_ids >= size))
        refuse(faults, f"row {{row}} has the token id {{value}}, but ids run from 0 to {size - 1}", token_ids)
        if limit is not None:
            beyond = real & (tokens.position >= limit)
            refuse(
                beyond, f"row {{row}} reaches position {{value}}, but the model has {limit} positions", tokens.position
            )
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
        """The final features, and each block's new state."""
        config, positions = self.config, self.config.positions
        table = self.embedding if embedding is None else embedding
        assert table is not None
        x = table.rows(token_ids) * config.embedding_scale
        if isinstance(positions, LearnedPositions):
            x += jnp.take(self.positions[...], context.tokens.position + positions.offset, axis=0, mode="clip")
        elif isinstance(positions, RelativePositions):
            context = context.replace(relative_bias=relative_bias(self.positions[...], positions, not self.causal))
        elif isinstance(positions, RotaryPositions):
            context = context.replace(rotary=positions)
        # Nothing can raise under jit, and a clamped index would pass for a result.
        x = jnp.where(faults[:, :, None], jnp.nan, jnp.where(context.tokens.segment[:, :, None] != 0, x, 0))
        x = x if self.embedding_norm is None else self.embedding_norm(x)
        x = dropout(x, config.embedding_dropout, context.fold_in(0).dropout_key)
        updated = []
        for index, block in enumerate(self.blocks):
            with jax.named_scope(f"block_{index}"):
                if states is None:
                    x, _ = block(x, None, context.fold_in(2 + index))
                else:
                    x, state = _step_block(block, x, states[index], context)
                    updated.append(state)
        x = x if self.final_norm is None else self.final_norm(x)
        return dropout(x, config.output_dropout, context.fold_in(1).dropout_key), tuple(updated)
