"""The one attention layer: self or cross, with grouped KV heads."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ...configs.layers import AttentionConfig
from ..cache.keys import KeyValueCache, Stored
from ..checks import AnyArray
from ..configured import Configured
from ..kernels import platform
from ..norms import build_norm
from ..positions import rotate
from ..protocol import LayerContext, LayerSite, StateSpec, build_layer
from ..tokens import Tokens
from ..weights.linear import Linear
from .backends import attend
from .biases import Bias
from .dense import Keys, Pattern, Queries
from .observed import Observed


class _Operands(NamedTuple):
    """What one call attends with, and the layer's state once it has stored the new keys."""

    query: Float[Array, "batch length kv_heads group head_dim"]
    parts: list[Keys]
    bias: Bias | None
    state: KeyValueCache | Stored | None


class Attention(Configured):
    """Attention whose projections are `qkv` for self-attention, and `query` and `key_value` for cross-attention.

    Fused outputs are laid out KV head by KV head (its queries, its key, its value), so that they shard by head.
    """

    def __init__(self, config: AttentionConfig, site: LayerSite) -> None:
        self.config = config
        self.cross = site.cross
        self.mask = config.mask or site.default_mask
        heads = config.head_shape(site.dim, site.num_heads)
        self.kv_heads = heads.kv_heads
        self.group = heads.group
        self.head_dim = heads.head_dim
        width = self.kv_heads * self.head_dim
        init = {"rngs": site.rngs, "dtype": site.dtype}
        # Logits start at unit variance whatever the scale is. T5's is 1, which would saturate the softmax.
        gain = 1.0 if config.scale is None else self.head_dim**-0.5 / config.scale
        if self.cross:
            self.query = Linear(site.dim, self.group * width, bias=config.qkv_bias, gain=gain, **init)
            self.key_value = Linear(site.dim, 2 * width, bias=config.qkv_bias, **init)
        else:
            gains = np.ones((self.kv_heads, self.group + 2, self.head_dim), np.float32)
            gains[:, : self.group] = gain
            self.qkv = Linear(site.dim, gains.size, bias=config.qkv_bias, gain=gains.reshape(-1, 1), **init)
        self.output = Linear(self.group * width, site.dim, bias=config.output_bias, **init)
        self.query_norm = None if config.qk_norm is None else build_norm(config.qk_norm, self.head_dim, **init)
        self.key_norm = None if config.qk_norm is None else build_norm(config.qk_norm, self.head_dim, **init)

    def init_states(self, spec: StateSpec) -> KeyValueCache | Stored:
        """The source's keys and values for cross-attention, and an empty cache for self-attention."""
        if self.cross:
            return self._source_keys(spec.source_data, spec.source)
        return KeyValueCache.empty(
            self.mask,
            batch_size=spec.batch_size,
            prompt_capacity=spec.prompt_capacity,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            dtype=self._dtype,
        )

    def __call__(
        self, x: Float[AnyArray, "rows length dim"], state: Any, context: LayerContext
    ) -> tuple[Float[Array, "rows length dim"], Any]:
        # The beams of an input share its keys, so they attend as that input's queries.
        batch = len(x) if state is None else len(jax.tree.leaves(state)[0])
        grouped = x.reshape(batch, -1, x.shape[-1])
        tokens = context.tokens.regroup(batch)
        if self.cross:
            operands = self._cross_operands(grouped, state, context.replace(tokens=tokens))
        else:
            operands = self._self_operands(grouped, state, context.replace(tokens=tokens))
        scale = self.config.scale or self.head_dim**-0.5
        queries = Queries.of((operands.query * scale).astype(self._dtype), tokens)
        pattern = Pattern(self.mask, operands.bias, self.config.dropout, context.dropout_key, context.observing)
        attended = attend(queries, operands.parts, pattern, self.config.backend, context.searching)
        state = operands.state
        if attended.logits is not None:
            state = Observed.of(state, attended.logits, operands.parts, self.cross)
        return self.output(attended.output_by_token().reshape(*x.shape[:2], -1), context.used), state

    @property
    def _dtype(self) -> DTypeLike:
        """The type of the queries, keys and values."""
        if platform.current().float32_cache:
            return jnp.float32
        # Beside int8 weights, the last leaf is their scale.
        return jax.tree.leaves(self.output.weight)[-1].dtype

    def _heads(
        self, x: Float[Array, "batch length width"], count: int
    ) -> Float[Array, "batch length kv_heads count head_dim"]:
        return x.reshape(*x.shape[:2], self.kv_heads, count, self.head_dim)

    def _source_keys(self, data: Float[AnyArray, "batch source dim"] | None, tokens: Tokens | None) -> Stored:
        assert data is not None and tokens is not None
        key, value = jnp.unstack(self._heads(self.key_value(data, tokens.real), 2), axis=3)
        if self.key_norm is not None:
            key = self.key_norm(key)
        return Stored.of(key, value, self._dtype)

    def _cross_operands(
        self, x: Float[AnyArray, "batch length dim"], state: Stored | None, context: LayerContext
    ) -> _Operands:
        assert context.source is not None
        query = self._heads(self.query(x, context.used), self.group)
        if self.query_norm is not None:
            query = self.query_norm(query)
        source = self._source_keys(context.source_data, context.source) if state is None else state
        return _Operands(query, [source.at(context.source)], context.source_bias, state)

    def _self_operands(
        self, x: Float[AnyArray, "batch length dim"], cache: KeyValueCache | None, context: LayerContext
    ) -> _Operands:
        fused = self._heads(self.qkv(x, context.used), self.group + 2)
        query = fused[:, :, :, :-2]
        key = fused[:, :, :, -2]
        value = fused[:, :, :, -1]
        if self.query_norm is not None and self.key_norm is not None:
            query = self.query_norm(query)
            key = self.key_norm(key)
        if context.rotary is not None:
            query = rotate(query, context.tokens.position, context.rotary)
            key = rotate(key, context.tokens.position, context.rotary)
        new = Stored.of(key, value, self._dtype)
        if cache is None:
            return _Operands(query, [new.at(context.tokens)], context.relative_bias, None)
        cache, parts = cache.extend(new, context.placements[cache.window or 0])
        return _Operands(query, parts, context.relative_bias, cache)


build_layer.register(AttentionConfig, Attention)
