"""Whole models, and building them from configs."""

from typing import Any, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ...configs.models import AudioEncoderConfig, DecoderConfig, EncoderConfig, EncoderDecoderConfig
from ..cache.states import DecoderStates
from ..checks import Unchecked
from ..configured import Configured
from ..kernels.precision import full_float32
from ..weights.int8 import quantize
from .audio_encoder import AudioEncoder
from .decoder import Decoder
from .encoder import Encoder


def _encoder_of(config: EncoderDecoderConfig, rngs: nnx.Rngs, dtype: DTypeLike) -> Encoder | AudioEncoder:
    if isinstance(config.encoder, AudioEncoderConfig):
        return AudioEncoder(config.encoder, rngs=rngs, dtype=dtype)
    return Encoder(config.encoder, rngs=rngs, dtype=dtype, own_embedding=not config.share_embeddings)


class EncoderDecoder(Configured):
    """An encoder, and a decoder that cross-attends to its features.

    With an `AudioEncoder`, `source_ids` are log-mel frames [batch, frames, bins], and `source_lengths` count frames.
    """

    skips_idle_rows = True

    def __init__(self, config: EncoderDecoderConfig, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32) -> None:
        self.config = config
        self.encoder = _encoder_of(config, rngs, dtype)
        self.decoder = Decoder(config.decoder, rngs=rngs, dtype=dtype)

    def encode(
        self, source_ids: Int[ArrayLike, "batch source"] | Unchecked, **options: Any
    ) -> Float[Array, "batch source dim"]:
        """The encoder's features. It takes `Encoder.__call__`'s options."""
        if isinstance(self.encoder, AudioEncoder):
            return self.encoder(source_ids, **options)
        shared = self.decoder.embedding if self.config.share_embeddings else None
        return self.encoder(source_ids, embedding=shared, **options)

    def encoded_lengths(self, source_lengths: Any) -> Any:
        """How many of the encoder's features are real, for sources of these lengths. None stands for all."""
        if source_lengths is None or not isinstance(self.encoder, AudioEncoder):
            return source_lengths
        return self.encoder.positions_of(source_lengths)

    def __call__(
        self,
        source_ids: Int[ArrayLike, "batch source"] | Unchecked,
        token_ids: Int[ArrayLike, "batch length"] | Unchecked,
        *,
        source_lengths: Int[ArrayLike, " batch"] | Unchecked | None = None,
        source_segment_ids: Int[ArrayLike, "batch source"] | Unchecked | None = None,
        dropout_key: PRNGKeyArray | None = None,
        **options: Any,
    ) -> Float[Array, "batch length vocab"]:
        """The logits of a full pass. `token_ids` begin with the start token; other options go to the decoder."""
        encoder_key, decoder_key = (None, None) if dropout_key is None else jax.random.split(dropout_key)
        data = self.encode(source_ids, lengths=source_lengths, segment_ids=source_segment_ids, dropout_key=encoder_key)
        return self.decoder(
            token_ids,
            cross_attention_data=data,
            cross_attention_lengths=self.encoded_lengths(source_lengths),
            cross_attention_segment_ids=source_segment_ids,
            dropout_key=decoder_key,
            **options,
        )

    @full_float32()
    def prefill_states(
        self,
        token_ids: Int[ArrayLike, "batch length"] | Unchecked,
        *,
        source_ids: Int[ArrayLike, "batch source"] | Unchecked,
        source_lengths: Int[ArrayLike, " batch"] | Unchecked | None = None,
        **options: Any,
    ) -> DecoderStates:
        """Encodes the source, and passes the rest to `Decoder.prefill_states`."""
        data = self.encode(source_ids, lengths=source_lengths)
        return self.decoder.prefill_states(
            token_ids,
            cross_attention_data=data,
            cross_attention_lengths=self.encoded_lengths(source_lengths),
            **options,
        )

    def extend_step(
        self, states: DecoderStates, token_ids: Int[ArrayLike, "batch length"] | Unchecked, **options: Any
    ) -> tuple[DecoderStates, Float[Array, "batch length vocab"]]:
        """The decoder's `extend_step`, with its options."""
        return self.decoder.extend_step(states, token_ids, **options)

    def observe_step(
        self, states: DecoderStates, token_ids: Int[ArrayLike, "batch 1"] | Unchecked, **options: Any
    ) -> tuple[DecoderStates, Float[Array, "batch 1 vocab"], dict[str, Array]]:
        """The decoder's `observe_step`, with its options."""
        return self.decoder.observe_step(states, token_ids, **options)


WholeModel = Decoder | EncoderDecoder
_MODULES: dict[type, Any] = {
    DecoderConfig: Decoder,
    EncoderConfig: Encoder,
    AudioEncoderConfig: AudioEncoder,
    EncoderDecoderConfig: EncoderDecoder,
}


def decoder_of(model: WholeModel) -> Decoder:
    """The decoder of an encoder-decoder, or a decoder-only model itself."""
    return model.decoder if isinstance(model, EncoderDecoder) else model


def weight_dtype(dtype: Any) -> DTypeLike:
    """The type that `dtype` names, if weights can be stored in it."""
    for name in ("float32", "bfloat16", "float16", "int8"):
        if dtype in (name, jnp.dtype(name), getattr(jnp, name)):
            return jnp.dtype(name)
    raise ValueError(f"dtype must be float32, bfloat16, float16 or int8, got {dtype!r}")


@overload
def build(config: DecoderConfig, *, seed: int = 0, dtype: DTypeLike = "float32") -> Decoder: ...
@overload
def build(config: EncoderConfig, *, seed: int = 0, dtype: DTypeLike = "float32") -> Encoder: ...
@overload
def build(config: AudioEncoderConfig, *, seed: int = 0, dtype: DTypeLike = "float32") -> AudioEncoder: ...
@overload
def build(config: EncoderDecoderConfig, *, seed: int = 0, dtype: DTypeLike = "float32") -> EncoderDecoder: ...
def build(config: Any, *, seed: int = 0, dtype: Any = "float32") -> Any:
    """A model with random weights."""
    if type(config) not in _MODULES:
        raise TypeError(f"build takes a DecoderConfig, EncoderConfig or EncoderDecoderConfig, got {config!r}")
    if weight_dtype(dtype) == jnp.int8:
        return quantize(build(config, seed=seed))
    return _MODULES[type(config)](config, rngs=nnx.Rngs(seed), dtype=weight_dtype(dtype))
