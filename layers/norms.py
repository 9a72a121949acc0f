"""Norms from Flax, computed in float32."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ..configs.layers import NormConfig


def build_norm(config: NormConfig, dim: int, *, rngs: nnx.Rngs, dtype: DTypeLike) -> nnx.LayerNorm | nnx.RMSNorm:
    """A norm over `dim` features, whose parameters have the type `dtype`."""
    kind = nnx.RMSNorm if config.kind == "rms" else nnx.LayerNorm
    # The fast variance, E[x²] - E[x]², loses digits when the mean is large.
    return kind(dim, epsilon=config.epsilon, dtype=jnp.float32, param_dtype=dtype, use_fast_variance=False, rngs=rngs)
