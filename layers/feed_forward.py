"""The position-wise layer, plain or gated."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ..configs.layers import FeedForwardConfig
from .checks import AnyArray
from .configured import Configured
from .protocol import LayerContext, LayerSite, build_layer
from .weights.linear import Linear, dropout

_ACTIVATIONS = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


class GatesApart(nnx.Module):
    """Stands in for `gate_up` on a mesh, where a device must hold the gates and the values of the same features."""

    def __init__(self, gate: Linear, up: Linear) -> None:
        self.gate = gate
        self.up = up


class FeedForward(Configured):
    """Two projections around an activation. When gated, `gate_up` replaces `up`: it gives gates, then values."""

    def __init__(self, config: FeedForwardConfig, site: LayerSite) -> None:
        self.config = config
        hidden = config.hidden_dim or 4 * site.dim
        init = {"bias": config.bias, "rngs": site.rngs, "dtype": site.dtype}
        if config.gated:
            self.gate_up: Linear | GatesApart = Linear(site.dim, 2 * hidden, **init)
        else:
            self.up = Linear(site.dim, hidden, **init)
        self.down = Linear(hidden, site.dim, **init)

    def __call__(
        self, x: Float[AnyArray, "batch length dim"], state: Any, context: LayerContext
    ) -> tuple[Float[Array, "batch length dim"], Any]:
        activation = _ACTIVATIONS[self.config.activation]
        used = context.used
        if not self.config.gated:
            hidden = activation(self.up(x, used))
        elif isinstance(self.gate_up, GatesApart):
            hidden = activation(self.gate_up.gate(x, used)) * self.gate_up.up(x, used)
        else:
            gate, value = jnp.split(self.gate_up(x, used), 2, axis=-1)
            hidden = activation(gate) * value
        return self.down(dropout(hidden, self.config.dropout, context.dropout_key), used), state


build_layer.register(FeedForwardConfig, FeedForward)
