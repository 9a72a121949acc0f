"""What a layer of a block is given and must provide. Ours and users' own plug in the same way."""

import dataclasses
import functools
import importlib
from typing import Any, Protocol, runtime_checkable

import jax
from flax import nnx, struct
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ..configs.base import Config
from ..configs.masks import Mask
from ..configs.positions import RotaryPositions
from .attention.biases import DenseBias, RelativeBias
from .cache.cells import Placement
from .tokens import Tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSite:
    """Where a layer is being built: what the stack decides for it."""

    dim: int
    num_heads: int
    default_mask: Mask
    rngs: nnx.Rngs
    dtype: DTypeLike
    cross: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class StateSpec:
    """What a layer's state must hold. `prompt_capacity` tokens at most are fed before a search starts."""

    batch_size: int
    max_sequence_length: int
    prompt_capacity: int
    source: Tokens | None = None
    source_data: Float[Array, "batch source dim"] | None = None


class LayerContext(struct.PyTreeNode):
    """What all the layers share during one call.

    Attributes:
        tokens: The position of each input token, and whether it is real (`segment != 0`).
        placements: When stepping, where keys go, by window (0: none).
        source_data: Set only in a full pass; when stepping, layers have kept what they need of it.
        unpadded: Whether every token is known to be real, whatever the data are.
        observing: Attention wraps its new state in `Observed`.
    """

    tokens: Tokens
    rotary: RotaryPositions | None = struct.field(pytree_node=False, default=None)
    relative_bias: RelativeBias | None = None
    placements: dict[int, Placement] = struct.field(default_factory=dict)
    source: Tokens | None = None
    source_data: Float[Array, "batch source dim"] | None = None
    source_bias: DenseBias | None = None
    dropout_key: PRNGKeyArray | None = None
    observing: bool = struct.field(pytree_node=False, default=False)
    unpadded: bool = struct.field(pytree_node=False, default=False)

    @property
    def used(self) -> Bool[Array, "batch length"] | None:
        """The rows that a projection must compute. None stands for all."""
        return None if self.unpadded else self.tokens.real

    @property
    def searching(self) -> bool:
        """Whether the rows are beams or samples, taking one step."""
        forked = any(placement.generated is not None for placement in self.placements.values())
        return forked and self.tokens.position.shape[1] == 1

    def fold_in(self, index: int) -> "LayerContext":
        """The context of the `index`th user of dropout."""
        if self.dropout_key is None:
            return self
        return self.replace(dropout_key=jax.random.fold_in(self.dropout_key, index))


@runtime_checkable
class Layer(Protocol):
    """An `nnx.Module`. One with memory also has `init_states(spec: StateSpec)`, returning batch-leading arrays."""

    def __call__(
        self, x: Float[Array, "batch length dim"], state: Any, context: LayerContext
    ) -> tuple[Float[Array, "batch length dim"], Any]:
        """The output and the new state. `state` is None in a full pass."""
        ...


@functools.singledispatch
def build_layer(config: Config, site: LayerSite) -> Layer:
    """The layer that a config describes. Add your own with `build_layer.register(config_class, layer_class)`."""
    # Our own layers import this module, and register themselves once a block is imported.
    importlib.import_module(".block", __package__)
    if build_layer.dispatch(type(config)) is not build_layer.dispatch(object):
        return build_layer(config, site)
    raise TypeError(f"nothing builds a layer from {type(config).__name__}; add it with @decodax.build_layer.register")
