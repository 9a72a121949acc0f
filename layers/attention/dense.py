"""Attention over one set of keys, in a form that merges with the results for other sets."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ...configs.masks import Mask
from ..tokens import Tokens, regroup
from ..weights.linear import dropout
from .biases import Bias
from .masks import dense_mask, within_segments

# Finite, so that a query that sees nothing gives exp(-inf - LOWEST) = 0 and not NaN.
LOWEST = float(jnp.finfo(jnp.float32).min)


class Queries(struct.PyTreeNode):
    """Scaled queries, grouped by the KV head that they read."""

    vectors: Float[Array, "batch kv_heads group target head_dim"]
    tokens: Tokens

    @classmethod
    def of(cls, by_token: Float[Array, "batch target kv_heads group head_dim"], tokens: Tokens) -> "Queries":
        """Queries from vectors that are laid out token by token, as a projection gives them."""
        return cls(by_token.transpose(0, 2, 3, 1, 4), tokens)

    @property
    def length(self) -> int:
        """How many queries each row has."""
        return self.vectors.shape[3]

    def regroup(self, rows: int) -> "Queries":
        """The same queries in `rows` rows: an input's beams stand side by side, or apart."""
        return self.replace(vectors=regroup(self.vectors, rows, axis=3), tokens=self.tokens.regroup(rows))


class Keys(struct.PyTreeNode):
    """Keys and values.

    Attributes:
        lineage: Under beam search, which of them are each query's ancestors.
        ancestors: In its place for wide beams, their cells. `tokens` then has an entry for each step.
    """

    keys: Float[Array, "batch kv_heads source head_dim"]
    values: Float[Array, "batch kv_heads source head_dim"]
    tokens: Tokens
    lineage: Bool[Array, "batch target source"] | None = None
    ancestors: Int[Array, "batch target steps"] | None = None

    @property
    def length(self) -> int:
        """How many cells each row has, filled or not."""
        return self.values.shape[2]


class Pattern(struct.PyTreeNode):
    """What shapes the attention weights, beside the queries and keys. When `observing`, the result keeps its logits."""

    mask: Mask = struct.field(pytree_node=False)
    bias: Bias | None = None
    dropout_rate: float = struct.field(pytree_node=False, default=0.0)
    dropout_key: PRNGKeyArray | None = None
    observing: bool = struct.field(pytree_node=False, default=False)

    @property
    def drops(self) -> bool:
        """Whether dropout acts."""
        return self.dropout_key is not None and self.dropout_rate > 0


class Partial(struct.PyTreeNode):
    """Attention over some of the keys. With weights exp(logit - shift): their sum, and the values' sum under them."""

    shift: Float[Array, "batch kv_heads group target 1"]
    total: Float[Array, "batch kv_heads group target 1"]
    weighted: Float[Array, "batch kv_heads group target head_dim"]
    logits: Float[Array, "batch kv_heads group target source"] | None = None

    @classmethod
    def nothing(cls, shape: tuple[int, ...]) -> "Partial":
        """Attention over no keys, for queries of this shape."""
        total = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return cls(shift=total + LOWEST, total=total, weighted=jnp.zeros(shape, jnp.float32))

    @classmethod
    def of(
        cls,
        output: Float[Array, "batch kv_heads group target head_dim"],
        log_total: Float[Array, "batch kv_heads group target 1"],
    ) -> "Partial":
        """The result whose `output` and `log_total` are these."""
        return cls(shift=log_total, total=jnp.ones_like(log_total), weighted=output)

    def merge(self, other: "Partial") -> "Partial":
        """Attention over this result's keys and then the other's, under one softmax."""
        shift = jax.lax.stop_gradient(jnp.maximum(self.shift, other.shift))
        ours = jnp.exp(self.shift - shift)
        theirs = jnp.exp(other.shift - shift)
        total = ours * self.total + theirs * other.total
        weighted = ours * self.weighted + theirs * other.weighted
        logits = None
        if self.logits is not None and other.logits is not None:
            logits = jnp.concat([self.logits, other.logits], axis=-1)
        return self.replace(shift=shift, total=total, weighted=weighted, logits=logits)

    def regroup(self, rows: int) -> "Partial":
        """The same result in `rows` rows, as `Queries.regroup` would have set its queries."""
        return jax.tree.map(lambda array: regroup(array, rows, axis=3), self)

    def output(self) -> Float[Array, "batch kv_heads group target head_dim"]:
        """The mean of the values under the softmax, and zero for a query that sees nothing."""
        return self.weighted / jnp.where(self.total == 0, 1, self.total)

    def output_by_token(self) -> Float[Array, "batch target kv_heads group head_dim"]:
        """The output, laid out as `Queries.of` takes its vectors."""
        return self.output().transpose(0, 3, 1, 2, 4)

    def log_total(self) -> Float[Array, "batch kv_heads group target 1"]:
        """The log of the softmax's denominator, and LOWEST for a query that sees nothing."""
        return self.shift + jnp.log(jnp.where(self.total == 0, 1, self.total))


def seen(queries: Queries, keys: Keys, mask: Mask) -> Bool[Array, "batch 1 target source"]:
    """Which keys each query sees: those that the mask shows, in its own segment and among its own ancestors."""
    shown = dense_mask(within_segments(mask), queries.tokens, keys.tokens)
    return shown if keys.lineage is None else shown & keys.lineage[:, None]


def _logits(queries: Queries, keys: Keys, pattern: Pattern) -> Float[Array, "batch kv_heads group target source"]:
    batch, kv_heads, group, target, head_dim = queries.vectors.shape
    flat = queries.vectors.reshape(batch, kv_heads, group * target, head_dim)
    logits = jnp.einsum("bhtd,bhsd->bhts", flat, keys.keys, preferred_element_type=jnp.float32)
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
    kept = kept.reshape(batch, kv_heads, group * target, source)
    weighted = jnp.matmul(kept, keys.values, preferred_element_type=jnp.float32)
    return Partial(
        shift=shift,
        total=weights.sum(axis=-1, keepdims=True),
        weighted=weighted.reshape(queries.vectors.shape),
        logits=logits if pattern.observing else None,
    )
