"""The model protocol: all that the runtime knows of a model."""

import dataclasses
from typing import Any, Protocol, runtime_checkable

from flax import struct
from jaxtyping import Array, ArrayLike, Float, Int


@dataclasses.dataclass(frozen=True, kw_only=True)
class SourceSpec:
    """What a model takes as its source.

    Attributes:
        vocab_size: Of a source that is token ids. None if it takes only float features.
        feature_dim: The last axis of a source that is float features. None takes any shape.
        max_positions: The longest source. None has no limit.
        bias_heads: How many heads a cross-attention bias may have beside 1. None if it takes no biases.
        start_token_id: What the decoder's prefix starts with, unless the caller says otherwise.
        stride: How many rows of a source make one of the positions that cross-attention sees.
        is_audio: Whether its features are log-mel frames.
    """

    vocab_size: int | None
    feature_dim: int | None
    max_positions: int | None
    bias_heads: int | None
    start_token_id: int | None
    stride: int = 1
    is_audio: bool = False

    def positions_of(self, length: int) -> int:
        """How many positions cross-attention sees of a source with this many rows."""
        return -(-length // self.stride)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """What inputs are checked against. It is the same whatever the weights are.

    Attributes:
        max_positions: The most tokens that the decoder can be fed. None has no limit.
        source: None for a decoder-only model.
        seen_ahead: A prompt must have more tokens than this, since those all see each other.
        normalize: Whether its scores are logits. Otherwise they are summed as they come.
        grows: Whether its cache can `grow`, and is no larger for a `Capacity` of more steps until it is forked.
        skips_empty_cells: Whether a step's cost follows the tokens in the cache, and not its size.
        resumes: Whether it is `Resumable`.
        window: The fewest keys that any of its layers keeps. None: they all keep every key.
    """

    vocab_size: int
    max_positions: int | None
    source: SourceSpec | None = None
    seen_ahead: int = 0
    normalize: bool = True
    grows: bool = False
    skips_empty_cells: bool = False
    resumes: bool = False
    window: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capacity:
    """How many tokens a row's cache must have room for: in its source, in its prompt, and generated."""

    source: int
    prompt: int
    steps: int


class Source(struct.PyTreeNode):
    """Right-padded token ids [batch, width] or float features [batch, width, ...], and cross-attention's biases."""

    values: ArrayLike
    lengths: Int[ArrayLike, " batch"]
    biases: Float[ArrayLike, "batch heads target width"] | None = None


@runtime_checkable
class Model(Protocol):
    """A pytree whose arrays are its weights. Every leaf of its cache leads with the inputs, or with their beams."""

    @property
    def spec(self) -> ModelSpec: ...

    def prefill_cache(
        self,
        token_ids: Int[Array, "batch length"],
        lengths: Int[Array, " batch"],
        source: Source | None,
        capacity: Capacity,
    ) -> Any:
        """A cache that holds each row's first `lengths` tokens. Its shapes follow from `capacity`, not the widths."""
        ...

    def extend_step(
        self, cache: Any, token_ids: Int[Array, "rows length"], /, *, lengths: Int[Array, " rows"] | None = None
    ) -> tuple[Any, Float[Array, "rows length vocab"]]:
        """The cache after each row's first `lengths` tokens, and the scores that follow each token.

        A model that can show its attention also has `observe_step`, as `Decoder` does.
        """
        ...


class Resumable(Model, Protocol):
    """A model whose cache of one prompt can serve another that starts with the same tokens."""

    def restart_cache(self, cache: Any, lengths: Int[Array, " batch"], capacity: Capacity) -> Any:
        """A prefilled cache of this capacity's shapes, with only each row's first `lengths` tokens."""
        ...

    def extend_cache(self, cache: Any, token_ids: Int[Array, "batch length"], lengths: Int[Array, " batch"]) -> Any:
        """The cache after each row's first `lengths` further tokens. It computes no scores."""
        ...
