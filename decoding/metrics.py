"""How uncertain the model is at one step, about its next token and in its attention."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int


class Metrics(struct.PyTreeNode):
    """In bits. Those of self-attention count only visible keys, and are None for a model that shows no attention.

    Attributes:
        entropy: Of the model's own next-token distribution, before processors.
        varentropy: The variance of that distribution's surprisal, in bits squared.
        normalized_attention_entropy: Over log2 of the visible keys, so from 0 to 1; 0 for a single key.
        normalized_attention_varentropy: Over that logarithm squared.
        head_disagreement: The mean total variation distance of a layer's heads from their average, from 0 to 1.
        attention_strength: The mean absolute score before the softmax.
    """

    entropy: Float[Array, "*steps"]
    varentropy: Float[Array, "*steps"]
    attention_entropy: Float[Array, "*steps layers heads"] | None = None
    attention_varentropy: Float[Array, "*steps layers heads"] | None = None
    normalized_attention_entropy: Float[Array, "*steps layers heads"] | None = None
    normalized_attention_varentropy: Float[Array, "*steps layers heads"] | None = None
    head_disagreement: Float[Array, "*steps layers"] | None = None
    attention_strength: Float[Array, "*steps layers"] | None = None


def shown(extras: Any, name: str) -> Array | None:
    """One of the attention arrays in the third value of `tokens_to_scores`."""
    return extras.get(name) if isinstance(extras, Mapping) else None


def _log_softmax(logits: Float[Array, "*rows keys"]) -> Float[Array, "*rows keys"]:
    """All -inf where no key is visible."""
    logits = logits.astype(jnp.float32)
    return jnp.where(logits == -jnp.inf, -jnp.inf, jax.nn.log_softmax(logits))


def _moments(log_probs: Float[Array, "*rows count"]) -> tuple[Float[Array, "*rows"], Float[Array, "*rows"]]:
    """Entropy and varentropy."""
    probs = jnp.exp(log_probs)
    surprisal = jnp.where(probs == 0, 0, -log_probs / math.log(2))
    entropy = (probs * surprisal).sum(axis=-1, keepdims=True)
    return entropy[..., 0], (probs * (surprisal - entropy) ** 2).sum(axis=-1)


def measure(log_probs: Float[Array, "rows vocab"], logits: Float[Array, "rows layers heads keys"] | None) -> Metrics:
    """A step's metrics. `logits` are attention's, with -inf for a hidden key."""
    metrics = Metrics(*_moments(log_probs))
    if logits is None:
        return metrics
    visible = logits != -jnp.inf
    log_weights = _log_softmax(logits)
    weights = jnp.exp(log_weights)
    entropy, varentropy = _moments(log_weights)
    count = visible.sum(axis=3)
    most = jnp.log2(jnp.maximum(count, 2).astype(jnp.float32))
    return metrics.replace(
        attention_entropy=entropy,
        attention_varentropy=varentropy,
        normalized_attention_entropy=entropy / most,
        normalized_attention_varentropy=varentropy / most**2,
        head_disagreement=jnp.abs(weights - weights.mean(axis=2, keepdims=True)).sum(axis=3).mean(axis=2) / 2,
        attention_strength=jnp.where(visible, jnp.abs(logits), 0).sum(axis=(2, 3)) / jnp.maximum(count.sum(axis=2), 1),
    )


def _by_position(weights: Float[Array, "heads keys"], positions: Int[Array, " keys"], width: int) -> Array:
    return jnp.zeros((len(weights), width)).at[:, positions].add(weights, mode="drop")


def attention_weights(extras: Any, width: int) -> tuple[Array | None, Array | None]:
    """The weights of self-attention, over `width` positions, and of cross-attention."""
    own = shown(extras, "attention_logits")
    cross = shown(extras, "cross_attention_logits")
    if own is None and cross is None:
        raise ValueError("output_attentions needs a model that shows its attention, as {'attention_logits': ...} third")
    own, cross = jax.tree.map(lambda logits: jnp.exp(_log_softmax(logits)), (own, cross))
    if own is not None and (positions := shown(extras, "attention_positions")) is not None:
        own = jax.vmap(jax.vmap(lambda weights, at: _by_position(weights, at, width)))(own, positions)
    return own, cross
