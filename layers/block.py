"""The one block: self-attention, optional cross-attention and feed-forward, each with its residual and norm."""

import dataclasses
from typing import Any

from jaxtyping import Array, Float

from ..configs.layers import BlockConfig
from ..configs.masks import Bidirectional
from . import feed_forward  # noqa: F401 (importing them registers their builders)
from .attention import layer as attention  # noqa: F401 (importing them registers their builders)
from .configured import Configured
from .norms import build_norm
from .protocol import LayerContext, LayerSite, StateSpec, build_layer
from .weights.linear import dropout


class Block(Configured):
    """Residual layers. Each is an attribute under its config's field name, and its norm is `<name>_norm`."""

    def __init__(self, config: BlockConfig, site: LayerSite) -> None:
        self.config = config
        cross_site = dataclasses.replace(site, cross=True, default_mask=Bidirectional())
        sites = {"attention": site, "cross_attention": cross_site, "feed_forward": site}
        self.names = tuple(name for name in sites if getattr(config, name) is not None)
        for name in self.names:
            setattr(self, name, build_layer(getattr(config, name), sites[name]))
            setattr(self, f"{name}_norm", build_norm(config.norm, site.dim, rngs=site.rngs, dtype=site.dtype))

    def init_states(self, spec: StateSpec) -> dict[str, Any]:
        """Each layer's first state by its name, and None for a layer with no memory."""
        states = {}
        for name in self.names:
            layer = getattr(self, name)
            states[name] = layer.init_states(spec) if hasattr(layer, "init_states") else None
        return states

    def __call__(
        self, x: Float[Array, "batch length dim"], states: dict[str, Any] | None, context: LayerContext
    ) -> tuple[Float[Array, "batch length dim"], dict[str, Any]]:
        pre_norm = self.config.norm_place == "pre"
        updated = {}
        for index, name in enumerate(self.names):
            layer = getattr(self, name)
            norm = getattr(self, f"{name}_norm")
            state = None if states is None else states[name]
            y, updated[name] = layer(norm(x) if pre_norm else x, state, context.fold_in(2 * index))
            x = x + dropout(y, self.config.dropout, context.fold_in(2 * index + 1).dropout_key)
            if not pre_norm:
                x = norm(x)
        return x, updated
