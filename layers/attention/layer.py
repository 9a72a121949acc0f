"""The one attention layer: self or cross, with grouped KV heads."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from ...configs.layers import AttentionConfig
from ..cache.keys import KeyValueCache, Stored
from ..norms import build_norm
from ..positions import rotate
from ..protocol import LayerContext, LayerSite, StateSpec, build_layer
from ..weights.linear import Linear
from .backends import attend
from .dense import Keys, Pattern, Queries
from .observed import Observed


class Attention(nnx.Module):
    """Self-attention has one projection, `qkv`; cross-attention has `query` and `key_value`.

    Fused outputs are laid out KV head by KV head (its queries, its key, its value), so that they shard by head.
    """

    def __init__(self, config: AttentionConfig, site: LayerSite) -> None:
        self.config, self.cross, self.mask = config, site.cross, config.mask or site.default_mask
        self.kv_heads, self.group, self.head_dim = config.head_shape(site.dim, site.num_heads)
        width, init = self.kv_heads * self.head_dim, {"rngs": site.rngs, "dtype": site.dtype}
        # Logits start at unit variance whatever the scale is. T5's is 1, which would saturate the softmax.
        gain = 1.0 if config.scale is None else self.head_dim**-0.5 / config.scale
        if self.cross:
            self.query = Linear(site.dim, self.group * width, bias=config.qkv_bias, gain=gain, **init)
            self.key_value = Linear(site.dim, 2 * width, bias=config.qkv_bias, **init)
        else:
            gains = np.float32(([gain] * self.group + [1, 1]) * self.kv_heads).repeat(self.head_dim)[:, None]
            self.qkv = Linear(site.dim, (self.group + 2) * width, bias=config.qkv_bias, gain=gains, **init)
        self.output = Linear(self.group * width, site.dim, bias=config.output_bias, **init)
        self.query_norm = config.qk_norm and build_norm(config.qk_norm, self.head_dim, **init)
        self.key_norm = config.qk_norm and build_norm(config.qk_norm, self.head_dim, **init)

    @property
    def _dtype(self) -> Any:
        # The CPU would convert a whole 16-bit cache at every step. Beside int8 weights, the last leaf is their scale.
        return jnp.float32 if jax.default_backend() == "cpu" else jax.tree.leaves(self.output.weight)[-1].dtype

    def init_states(self, spec: StateSpec) -> KeyValueCache | Stored:
        if self.cross:
            return self._source_keys(spec.source_data)
        lookback, looks_ahead = self.mask.lookback, self.mask.lookahead != 0
        window = None if lookback is None else lookback + 1
        capacity = min(spec.prompt_capacity, window or spec.prompt_capacity)
        shape = (spec.batch_size, self.kv_heads, capacity, self.head_dim)
        return KeyValueCache(window, looks_ahead, Stored(jnp.zeros(shape, self._dtype), jnp.zeros(shape, self._dtype)))

    def __call__(
        self, x: Float[Array, "rows length dim"], state: Any, context: LayerContext
    ) -> tuple[Float[Array, "rows length dim"], Any]:
        # The beams of an input share its keys, so they attend as that input's queries.
        batch = len(x) if state is None else len(jax.tree.leaves(state)[0])
        grouped, tokens = x.reshape(batch, -1, x.shape[-1]), context.tokens.regroup(batch)
        if self.cross:
            assert context.source is not None
            query, bias = self._heads(self.query(grouped), self.group), context.source_bias
            query = query if self.query_norm is None else self.query_norm(query)
            parts = [(self._source_keys(context.source_data) if state is None else state).at(context.source)]
        else:
            query, parts, state = self._own_keys(grouped, state, context.replace(tokens=tokens))
            bias = context.relative_bias
        query = (query * (self.config.scale or self.head_dim**-0.5)).astype(self._dtype)
        pattern = Pattern(self.mask, bias, self.config.dropout, context.dropout_key, keep_logits=context.observing)
        queries = Queries(query.transpose(0, 2, 3, 1, 4), tokens)
        attended = attend(queries, parts, pattern, self.config.backend, context.searching)
        if attended.logits is not None:
            state = Observed.of(state, attended.logits, parts, self.cross)
        return self.output(attended.output().transpose(0, 3, 1, 2, 4).reshape(*x.shape[:2], -1)), state

    def _heads(self, x: Float[Array, "batch length width"], count: int) -> Array:
        return x.reshape(*x.shape[:2], self.kv_heads, count, self.head_dim)

    def _stored(self, key: Array, value: Array) -> Stored:
        return Stored(key.swapaxes(1, 2).astype(self._dtype), value.swapaxes(1, 2).astype(self._dtype))

    def _source_keys(self, data: Float[Array, "batch source dim"] | None) -> Stored:
        assert data is not None
        key, value = jnp.unstack(self._heads(self.key_value(data), 2), axis=3)
        return self._stored(key if self.key_norm is None else self.key_norm(key), value)

    def _own_keys(
        self, x: Float[Array, "batch length dim"], cache: KeyValueCache | None, context: LayerContext
    ) -> tuple[Array, list[Keys], KeyValueCache | None]:
        fused = self._heads(self.qkv(x), self.group + 2)
        query, key, value = fused[:, :, :, :-2], fused[:, :, :, -2], fused[:, :, :, -1]
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if context.rotary is not None:
            query, key = (rotate(part, context.tokens.position, context.rotary) for part in (query, key))
        new = self._stored(key, value)
        if cache is None:
            return query, [new.at(context.tokens)], None
        cache, parts = cache.extend(new, context.placements[cache.window or 0])
        return query, parts, cache


build_layer.register(AttentionConfig, Attention)
