"""Configs of stacks and whole models."""

import dataclasses
from typing import ClassVar

from .base import Config
from .layers import AttentionConfig, BlockConfig, NormConfig
from .masks import Mask
from .positions import LearnedPositions, RelativePositions, RotaryPositions
from .serialization import register


@dataclasses.dataclass(frozen=True, kw_only=True)
class StackConfig(Config):
    """What encoders and decoders share.

    Attributes:
        layer_masks: Self-attention masks, repeated in turn over the layers.
        max_positions: The longest sequence. None has no limit.
        output_dropout: Acts after the final norm.
    """

    dim: int
    num_layers: int
    num_heads: int
    block: BlockConfig = dataclasses.field(default_factory=BlockConfig)
    layer_masks: tuple[Mask, ...] = ()
    positions: RotaryPositions | RelativePositions | LearnedPositions | None = dataclasses.field(
        default_factory=RotaryPositions
    )
    max_positions: int | None = None
    embedding_scale: float = 1.0
    embedding_norm: NormConfig | None = None
    embedding_dropout: float = 0.0
    final_norm: NormConfig | None = dataclasses.field(default_factory=NormConfig)
    output_dropout: float = 0.0

    def validate(self) -> None:
        self._at_least(1, "dim", "num_layers", "num_heads", "max_positions")
        self._rates("embedding_dropout", "output_dropout")
        if isinstance(self.positions, LearnedPositions) and self.max_positions is None:
            raise ValueError("learned positions need max_positions")
        if len(self.layer_masks) > self.num_layers:
            raise ValueError(f"layer_masks has {len(self.layer_masks)} masks for {self.num_layers} layers")
        if self.layer_masks and getattr(self.block.attention, "mask", "no such field") is not None:
            raise ValueError("layer_masks needs block.attention to have a `mask` field that is left None")
        if isinstance(self.block.cross_attention, AttentionConfig):
            self.block.cross_attention.head_shape(self.dim, self.num_heads)
        if isinstance(self.block.attention, AttentionConfig):
            head_dim = self.block.attention.head_shape(self.dim, self.num_heads).head_dim
            if isinstance(self.positions, RotaryPositions) and head_dim % 2:
                raise ValueError(f"rotary positions need an even head_dim, got {head_dim}")

    def mask_parts(self) -> set[Mask]:
        """The simple masks that self-attention is configured with, in any layer."""
        masks = (*self.layer_masks, getattr(self.block.attention, "mask", None))
        return {part for mask in masks if isinstance(mask, Mask) for part in mask.parts()}

    def block_at(self, layer: int) -> BlockConfig:
        """The config of one layer's block, with that layer's own mask."""
        if not self.layer_masks:
            return self.block
        return self.block.override({"attention.mask": self.layer_masks[layer % len(self.layer_masks)]})


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenStackConfig(StackConfig):
    """A stack that reads token ids."""

    vocab_size: int

    def validate(self) -> None:
        self._at_least(1, "vocab_size")
        super().validate()


def _check_is_encoder(config: StackConfig) -> None:
    if config.block.cross_attention is not None:
        raise ValueError("an encoder has nothing to cross-attend to; leave block.cross_attention None")


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderConfig(TokenStackConfig):
    """A stack that reads its whole input at once, and has no output head."""

    def validate(self) -> None:
        super().validate()
        _check_is_encoder(self)


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class AudioEncoderConfig(StackConfig):
    """An encoder of log-mel frames. Two convolutions stand for the embedding, and give a position to every two frames.

    Attributes:
        max_positions: Half the frames of a window. Whisper's 1,500 are 30 seconds.
    """

    num_mel_bins: int = 80

    frames_per_position: ClassVar[int] = 2

    def validate(self) -> None:
        super().validate()
        _check_is_encoder(self)
        self._at_least(1, "num_mel_bins")
        if self.max_positions is None:
            raise ValueError("an audio encoder needs max_positions, which sets the length of its window")

    @property
    def max_frames(self) -> int:
        """How many frames a window has."""
        return self.frames_per_position * (self.max_positions or 0)


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig(TokenStackConfig):
    """A decoder-only model, or half of an encoder-decoder.

    Attributes:
        tie_embeddings: The output head is the embedding table.
        output_scale: Multiplies the features that enter the head.
    """

    tie_embeddings: bool = True
    output_scale: float = 1.0
    logit_bias: bool = False

    def validate(self) -> None:
        super().validate()
        self._positive("output_scale")

    @property
    def decoder(self) -> "DecoderConfig":
        """This config itself, so that every model's config has a `decoder`."""
        return self


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderDecoderConfig(Config):
    """An encoder and its decoder. With `share_embeddings`, the encoder reads the decoder's embedding table."""

    encoder: EncoderConfig | AudioEncoderConfig
    decoder: DecoderConfig
    share_embeddings: bool = True
    decoder_start_token_id: int = 0

    def validate(self) -> None:
        encoder = self.encoder
        decoder = self.decoder
        if decoder.block.cross_attention is None:
            raise ValueError("the decoder cannot see the encoder; set decoder.block.cross_attention=AttentionConfig()")
        if encoder.dim != decoder.dim:
            raise ValueError(f"encoder.dim={encoder.dim} must equal decoder.dim={decoder.dim}")
        if isinstance(encoder, AudioEncoderConfig):
            if self.share_embeddings:
                raise ValueError("an audio encoder has no embedding table; set share_embeddings=False")
        elif self.share_embeddings and encoder.vocab_size != decoder.vocab_size:
            raise ValueError(
                f"vocabularies of {encoder.vocab_size} and {decoder.vocab_size} need share_embeddings=False"
            )
        if not 0 <= self.decoder_start_token_id < decoder.vocab_size:
            raise ValueError(f"decoder_start_token_id={self.decoder_start_token_id} is outside the vocabulary")


ModelConfig = DecoderConfig | EncoderDecoderConfig
