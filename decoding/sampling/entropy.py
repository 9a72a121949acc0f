"""The entropy-guided sampler: a branch for each row from its metrics, and that branch's filters."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..hypotheses import BRANCHES
from ..metrics import Metrics
from ..processors.protocol import Context, Scores
from ..settings import Filters, Thresholds

GREEDY, CLARIFY, EXPLORE, RESAMPLE, ADAPT = range(1, len(BRANCHES))


def branch_of(thresholds: Thresholds, scores: Scores, context: Context) -> Int[Array, " rows"]:
    metrics, rows, token = context.metrics, jnp.arange(len(scores)), thresholds.clarify_token_id
    assert metrics is not None
    sure, unsure = metrics.entropy < thresholds.low_entropy, metrics.entropy > thresholds.high_entropy
    even, uneven = metrics.varentropy < thresholds.low_varentropy, metrics.varentropy > thresholds.high_varentropy
    # A processor's ban holds for the clarifying token too.
    may_clarify = (token >= 0) & (context.last_tokens(1)[:, 0] != token) & (scores[rows, token] > -jnp.inf)
    cases = [sure & even, unsure & even & may_clarify, sure & uneven, unsure & uneven]
    return jnp.select(cases, [GREEDY, CLARIFY, EXPLORE, RESAMPLE], ADAPT).astype(jnp.int32)


def _attention(metrics: Metrics) -> list[Float[Array, " rows"]]:
    """Its spread, strength and disagreement, each from 0 to 1. A model that shows no attention gets one half."""
    parts = (metrics.normalized_attention_entropy, metrics.attention_strength, metrics.head_disagreement)
    if any(part is None for part in parts):
        return [jnp.full_like(metrics.entropy, 0.5)] * 3
    spread, strength, disagreement = (part.reshape(len(part), -1).mean(axis=1) for part in parts if part is not None)
    return [spread, strength / (1 + strength), disagreement]


def _level(value: Array, low: Array, high: Array) -> Array:
    """From -1, far below the thresholds, to 1 far above them."""
    return jnp.tanh((2 * value - low - high) / jnp.maximum(high - low, 1e-6))


def filters_of(branch: Int[Array, " rows"], base: Filters, thresholds: Thresholds, context: Context) -> Filters:
    metrics, gain = context.metrics, thresholds.entropy_gain
    assert metrics is not None
    spread, strength, disagreement = _attention(metrics)
    doubt = _level(metrics.entropy, thresholds.low_entropy, thresholds.high_entropy) / 4
    doubt += _level(metrics.varentropy, thresholds.low_varentropy, thresholds.high_varentropy) / 4
    explore, resample = branch == EXPLORE, branch == RESAMPLE
    heat = 1 + gain * jnp.select([explore, resample], [strength, 1 + spread], doubt)
    width = 1 + gain * jnp.select([explore, resample], [disagreement, 0.0], doubt)
    return Filters(
        temperature=jnp.where(branch == GREEDY, 0, base.temperature * heat),
        top_k=jnp.where(base.top_k > 0, jnp.maximum(jnp.round(base.top_k * width), 1), 0).astype(jnp.int32),
        top_p=base.top_p ** (1 / width) * jnp.where(resample, 1 - gain * (1 + spread) / 4, 1),
        min_p=jnp.minimum(base.min_p / width, 1),
    )
