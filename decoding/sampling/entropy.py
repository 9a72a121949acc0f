"""The entropy-guided sampler: a branch for each row from its metrics, and that branch's filters."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from ..hypotheses import BRANCHES
from ..metrics import Metrics
from ..processors.protocol import Context, Scores
from .draw import Filters

GREEDY, CLARIFY, EXPLORE, RESAMPLE, ADAPT = range(1, len(BRANCHES))
THRESHOLDS = ("low_entropy", "high_entropy", "low_varentropy", "high_varentropy", "entropy_gain")


class Numbers(struct.PyTreeNode):
    """`EntropySampling`'s fields for each row. No clarifying token is -1."""

    low_entropy: Float[Array, " rows"]
    high_entropy: Float[Array, " rows"]
    low_varentropy: Float[Array, " rows"]
    high_varentropy: Float[Array, " rows"]
    entropy_gain: Float[Array, " rows"]
    clarify_token_id: Int[Array, " rows"]
    base: Filters


def branch_of(scores: Scores, context: Context) -> Int[Array, " rows"]:
    """Which of `BRANCHES` each row takes at this step."""
    numbers: Numbers = context.settings.strategy
    metrics = context.metrics
    assert metrics is not None
    sure = metrics.entropy < numbers.low_entropy
    unsure = metrics.entropy > numbers.high_entropy
    even = metrics.varentropy < numbers.low_varentropy
    uneven = metrics.varentropy > numbers.high_varentropy
    token = numbers.clarify_token_id
    # A processor's ban holds for the clarifying token too.
    allowed = scores[jnp.arange(len(scores)), token] > -jnp.inf
    may_clarify = (token >= 0) & (context.last_tokens(1)[:, 0] != token) & allowed
    cases = [sure & even, unsure & even & may_clarify, sure & uneven, unsure & uneven]
    return jnp.select(cases, [GREEDY, CLARIFY, EXPLORE, RESAMPLE], ADAPT).astype(jnp.int32)


class _Attention(NamedTuple):
    """Three figures of a row's attention, each from 0 to 1."""

    spread: Array
    strength: Array
    disagreement: Array


def _attention(metrics: Metrics) -> _Attention:
    """A model that shows no attention gets one half throughout."""
    parts = (metrics.normalized_attention_entropy, metrics.attention_strength, metrics.head_disagreement)
    if any(part is None for part in parts):
        half = jnp.full_like(metrics.entropy, 0.5)
        return _Attention(half, half, half)
    means = _Attention(*(part.reshape(len(part), -1).mean(axis=1) for part in parts if part is not None))
    return means._replace(strength=means.strength / (1 + means.strength))


def _level(value: Array, low: Array, high: Array) -> Array:
    """From -1, far below the thresholds, to 1 far above them."""
    return jnp.tanh((2 * value - low - high) / jnp.maximum(high - low, 1e-6))


def filters_of(branch: Int[Array, " rows"], context: Context) -> Filters:
    """Each row's own filters, as its branch moves them."""
    numbers: Numbers = context.settings.strategy
    metrics = context.metrics
    assert metrics is not None
    attention = _attention(metrics)
    doubt = _level(metrics.entropy, numbers.low_entropy, numbers.high_entropy) / 4
    doubt += _level(metrics.varentropy, numbers.low_varentropy, numbers.high_varentropy) / 4
    cases = [branch == EXPLORE, branch == RESAMPLE]
    heat = 1 + numbers.entropy_gain * jnp.select(cases, [attention.strength, 1 + attention.spread], doubt)
    width = 1 + numbers.entropy_gain * jnp.select(cases, [attention.disagreement, 0.0], doubt)
    tightening = jnp.where(branch == RESAMPLE, 1 - numbers.entropy_gain * (1 + attention.spread) / 4, 1)
    base = numbers.base
    return Filters(
        temperature=jnp.where(branch == GREEDY, 0, base.temperature * heat),
        top_k=jnp.where(base.top_k > 0, jnp.maximum(jnp.round(base.top_k * width), 1), 0).astype(jnp.int32),
        top_p=base.top_p ** (1 / width) * tightening,
        min_p=jnp.minimum(base.min_p / width, 1),
    )
