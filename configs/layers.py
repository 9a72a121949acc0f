"""Configs of a block and its parts. Widths that all blocks share come from the stack."""

import dataclasses
from typing import Literal, NamedTuple

from .base import Config
from .masks import Mask
from .serialization import register

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
Backend = Literal["auto", "dense", "blockwise", "pallas"]


class HeadShape(NamedTuple):
    """An attention layer's KV heads, the query heads that read each of them, and a head's width."""

    kv_heads: int
    group: int
    head_dim: int


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class NormConfig(Config):
    """An RMS norm, or a layer norm with a bias. `epsilon` is added to the variance."""

    kind: Literal["rms", "layer"] = "rms"
    epsilon: float = 1e-6

    def validate(self) -> None:
        self._positive("epsilon")


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig(Config):
    """Self-attention or cross-attention, by its place in the block.

    Attributes:
        num_kv_heads: None gives each query head its own.
        head_dim: None is dim / num_heads.
        mask: None is causal in a decoder's self-attention, and bidirectional elsewhere.
        scale: Multiplies the logits. None is 1 / sqrt(head_dim).
        qk_norm: Normalises each head's queries and keys.
        dropout: On the attention weights.
    """

    num_kv_heads: int | None = None
    head_dim: int | None = None
    mask: Mask | None = None
    scale: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: NormConfig | None = None
    dropout: float = 0.0
    backend: Backend = "auto"

    def validate(self) -> None:
        self._at_least(1, "num_kv_heads", "head_dim")
        self._positive("scale")
        self._rates("dropout")

    def head_shape(self, dim: int, num_heads: int) -> HeadShape:
        """The layer's heads in a stack of this width and this many query heads."""
        kv_heads = self.num_kv_heads or num_heads
        if num_heads % kv_heads:
            raise ValueError(f"num_heads={num_heads} must be a multiple of num_kv_heads={kv_heads}")
        if self.head_dim is None and dim % num_heads:
            raise ValueError(f"dim={dim} must be a multiple of num_heads={num_heads}, or set head_dim")
        return HeadShape(kv_heads=kv_heads, group=num_heads // kv_heads, head_dim=self.head_dim or dim // num_heads)


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class FeedForwardConfig(Config):
    """The position-wise layer. `hidden_dim` None is 4 × dim, and `dropout` acts on the hidden features."""

    hidden_dim: int | None = None
    activation: Activation = "gelu"
    gated: bool = False
    bias: bool = False
    dropout: float = 0.0

    def validate(self) -> None:
        self._at_least(1, "hidden_dim")
        self._rates("dropout")


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockConfig(Config):
    """Up to three residual layers, each ours or your own. `dropout` acts on each one's output."""

    attention: Config = dataclasses.field(default_factory=AttentionConfig)
    cross_attention: Config | None = None
    feed_forward: Config = dataclasses.field(default_factory=FeedForwardConfig)
    norm: NormConfig = dataclasses.field(default_factory=NormConfig)
    norm_place: Literal["pre", "post"] = "pre"
    dropout: float = 0.0

    def validate(self) -> None:
        self._rates("dropout")
