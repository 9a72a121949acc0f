"""Reductions over groups of a row's scores: each in plain JAX, and the kernel that stands in for it."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from . import platform
from .choice import kernel_or_reference

_GROUP = 128
# A small vocabulary gains too little to pay for loading Numba.
_FEWEST_SCORES = 1024


def grouped(scores: Float[Array, "rows vocab"]) -> Float[Array, "rows groups group"]:
    """The scores in groups of consecutive tokens, the last of which is filled up with -inf."""
    size = min(_GROUP, scores.shape[1])
    padded = jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % size)), constant_values=-jnp.inf)
    return padded.reshape(len(scores), -1, size)


# Without their barriers, XLA merges these with a reduction over the groups, which is slower and cannot be shared.
def _maxima_reference(scores: Any) -> Any:
    groups = grouped(scores)
    maxima = groups.max(axis=2)
    if platform.current().maximum_drops_nan:
        maxima = jnp.where(jnp.isnan(groups).any(axis=2), jnp.nan, maxima)
    return jax.lax.optimization_barrier(maxima)


def _totals_reference(scores: Any, shifts: Any) -> Any:
    return jax.lax.optimization_barrier(jnp.exp(grouped(scores) - shifts[:, :, None]).sum(axis=2))


def _maxima_kernel(scores: Any) -> Any:
    from .cpu import logits

    return logits.group_maxima(scores, _GROUP)


def _totals_kernel(scores: Any, shifts: Any) -> Any:
    from .cpu import logits

    return logits.group_totals(scores, _GROUP, shifts)


def _suits_kernel(scores: Any) -> bool:
    return scores.dtype == jnp.float32 and scores.shape[1] >= _FEWEST_SCORES


def group_maxima(scores: Float[Array, "rows vocab"]) -> Float[Array, "rows groups"]:
    """Each group's largest score, or NaN if it holds one."""
    if not _suits_kernel(scores):
        return _maxima_reference(scores)
    return kernel_or_reference(_maxima_kernel, _maxima_reference, scores)


def group_totals(scores: Float[Array, "rows vocab"], shifts: Float[Array, "rows 1"]) -> Float[Array, "rows groups"]:
    """Each group's sum of exp(score - shift). No score may exceed its row's shift."""
    if not _suits_kernel(scores):
        return _totals_reference(scores, shifts)
    return kernel_or_reference(_totals_kernel, _totals_reference, scores, shifts)
