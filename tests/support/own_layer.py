"""A layer with memory, written as a user would."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

import decodax


@decodax.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class RunningMeanConfig(decodax.Config):
    gain: float = 1.0


class RunningMean(nnx.Module):
    def __init__(self, config, site):
        self.gain, self.dim = config.gain, site.dim
        self.mix = nnx.Linear(site.dim, site.dim, rngs=site.rngs, param_dtype=site.dtype)

    def init_states(self, spec):
        return jnp.zeros((spec.batch_size, 1, self.dim))

    def __call__(self, x, state, context):
        real = context.tokens.segment[:, :, None] != 0
        sums = jnp.cumsum(jnp.where(real, x, 0), axis=1) + (0 if state is None else state)
        return self.gain * self.mix(sums / (context.tokens.position[:, :, None] + 1)), sums[:, -1:]


decodax.build_layer.register(RunningMeanConfig, RunningMean)


@decodax.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class NoisyConfig(decodax.Config):
    pass


class Noisy(nnx.Module):
    """Its dropout acts unless the module is in evaluation mode."""

    def __init__(self, config, site):
        self.dropout = nnx.Dropout(0.5)

    def __call__(self, x, state, context):
        key = jax.random.key(0) if context.dropout_key is None else context.dropout_key
        return self.dropout(x, rngs=key), state


decodax.build_layer.register(NoisyConfig, Noisy)
