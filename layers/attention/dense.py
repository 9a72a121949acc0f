"""Attention over one set of keys, in a form that merges with the results for other sets."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ...configs.masks import Mask
from ..tokens import Tokens
from ..weights.linear import dropout
from .biases import Bias
from .masks import dense_mask, within_segments

# Finite, so that a query that sees nothing gives exp(-inf - LOWEST) = 0 and not NaN.
LOWEST = float(jnp.finfo(jnp.float32).min)


class Queries(struct.PyTreeNode):
    """Scaled queries, grouped by the KV head that they read."""

    vectors: Float[Array, "batch kv_heads group target head_dim"]
    tokens: Tokens


class Keys(struct.PyTreeNode):
    """Keys and values.

    Attributes:
        lineage: Under beam search, which of them are each query's ancestors.
        ancestors: In its place for wide beams, their slots. `tokens` then has an entry for each step.
        growing: They are still being written, so many slots may be empty.
        transposed: `keys` is [batch, kv_heads, head_dim, source].
    """

    keys: Float[Array, "batch kv_heads _ _"]
    values: Float[Array, "batch kv_heads source head_dim"]
    tokens: Tokens
    lineage: Bool[Array, "batch target source"] | None = None
    ancestors: Int[Array, "batch target steps"] | None = None
    growing: bool = struct.field(pytree_node=False, default=False)
    transposed: bool = struct.field(pytree_node=False, default=False)

    def by_row(self) -> Self:
        return self.replace(keys=self.keys.swapaxes(2, 3), transposed=False) if self.transposed else self


class Pattern(struct.PyTreeNode):
    """What shapes the attention weights, beside the queries and keys."""

    mask: Mask = struct.field(pytree_node=False)
    bias: Bias | None = None
    dropout_rate: float = struct.field(pytree_node=False, default=0.0)
    dropout_key: PRNGKeyArray | None = None
    keep_logits: bool = struct.field(pytree_node=False, default=False)


class Partial(struct.PyTreeNode):
    """With weights exp(logit - shift): their sum, and the sum of the values under them."""

    shift: Float[Array, "batch kv_heads group target 1"]
    total: Float[Array, "batch kv_heads group target 1"]
    weighted: Float[Array, "batch kv_heads group target head_dim"]
    logits: Float[Array, "batch kv_heads group target source"] | None = None

    @classmethod
    def nothing(cls, shape: tuple[int, ...]) -> Self:
        """Attention over no keys, for queries of this shape."""
        total = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return cls(total + LOWEST, total, jnp.zeros(shape, jnp.float32))

    def merge(self, other: "Partial") -> Self:
        shift = jax.lax.stop_gradient(jnp.maximum(self.shift, other.shift))
        ours, theirs = jnp.exp(self.shift - shift), jnp.exp(other.shift - shift)
        return self.replace(
            shift=shift,
            total=ours * self.total + theirs * other.total,
            weighted=ours * self.weighted + theirs * other.weighted,
            logits=None
            if self.logits is None or other.logits is None
            else jnp.concat([self.logits, other.logits], axis=-1),
        )

    def output(self) -> Float[Array, "batch kv_heads group target head_dim"]:
        """Zero for a query that sees nothing."""
        return self.weighted / jnp.where(self.total == 0, 1, self.total)

    def log_total(self) -> Float[Array, "batch kv_heads group target 1"]:
        return self.shift + jnp.log(jnp.where(self.total == 0, 1, self.total))


def seen(queries: Queries, keys: Keys, mask: Mask) -> Bool[Array, "batch 1 target source"]:
    shown = dense_mask(within_segments(mask), queries.tokens, keys.tokens)
    return shown if keys.lineage is None else shown & keys.lineage[:, None]


def _logits(queries: Queries, keys: Keys, pattern: Pattern) -> Float[Array, "batch kv_heads group target source"]:
    batch, kv_heads, group, target, head_dim = queries.vectors.shape
    flat = queries.vectors.reshape(batch, kv_heads, group * target, head_dim)
    axes = "bhtd,bhds->bhts" if keys.transposed else "bhtd,bhsd->bhts"
    logits = jnp.einsum(axes, flat, keys.keys, preferred_element_type=jnp.float32)
    logits = logits.reshape(batch, kv_heads, group, target, -1)
    if pattern.bias is not None:
        bias = pattern.bias.values(queries.tokens, keys.tokens).astype(jnp.float32)
        heads = (1, 1) if bias.shape[1] == 1 else (kv_heads, group)
        logits += bias.reshape(batch, *heads, *bias.shape[2:])
    return jnp.where(seen(queries, keys, pattern.mask)[:, :, None], logits, -jnp.inf)


def attend_densely(
    queries: Queries, keys: Keys, pattern: Pattern, shift: Float[Array, "batch kv_heads group target 1"] | None = None
) -> Partial:
    """Attention with all the logits at once. `shift` defaults to each query's largest logit."""
    logits = _logits(queries, keys, pattern)
    if shift is None:
        shift = jnp.maximum(jax.lax.stop_gradient(logits).max(axis=-1, keepdims=True), LOWEST)
    weights = jnp.exp(logits - shift)
    batch, kv_heads, group, target, source = weights.shape
    kept = dropout(weights, pattern.dropout_rate, pattern.dropout_key).astype(keys.values.dtype)
    weighted = jnp.matmul(
        kept.reshape(batch, kv_heads, group * target, source), keys.values, preferred_element_type=jnp.float32
    )
    total = weights.sum(axis=-1, keepdims=True)
    return Partial(shift, total, weighted.reshape(queries.vectors.shape), logits if pattern.keep_logits else None)
