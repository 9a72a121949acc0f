"""A `Decoder` or an `EncoderDecoder` under the model protocol."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from ...configs.masks import PrefixLM
from ...configs.models import AudioEncoderConfig
from ...decoding.model import Capacity, Model, ModelSpec, Source, SourceSpec
from ...decoding.settings import UNLIMITED
from ...layers.attention.backends import has_kernel
from ...layers.attention.layer import Attention
from ...layers.kernels import platform
from ...layers.models.decoder import Decoder
from ...layers.models.feeding import checked_feed, feed_in_chunks
from ...layers.models.whole import EncoderDecoder, decoder_of
from ...layers.sharding import gathered

_SHORTEST_CHUNK = 32


class StackModel(struct.PyTreeNode):
    """Float features stand for the encoder's output, and go straight to cross-attention, unless it reads audio."""

    module: Decoder | EncoderDecoder
    skips_idle_rows = True

    @property
    def spec(self) -> ModelSpec:
        config = self.module.config.decoder
        prefixes = [mask.length or 0 for mask in config.mask_parts() if isinstance(mask, PrefixLM)]
        blocks = decoder_of(self.module).blocks
        layers = [getattr(block, name) for block in blocks for name in block.names]
        masks = [layer.mask for layer in layers if type(layer) is Attention and not layer.cross]
        # A user's layer with memory makes its state for the longest sequence, and cannot take tokens back.
        grows = all(type(layer) is Attention for layer in layers if hasattr(layer, "init_states"))
        return ModelSpec(
            vocab_size=config.vocab_size,
            max_positions=config.max_positions,
            source=None if config.block.cross_attention is None else self._source_spec(),
            seen_ahead=max(prefixes, default=0),
            grows=grows,
            skips_empty_cells=all(has_kernel(layer.config.backend) for layer in layers if type(layer) is Attention),
            resumes=grows and config.block.cross_attention is None and all(mask.lookahead == 0 for mask in masks),
            window=min((mask.lookback + 1 for mask in masks if mask.lookback is not None), default=None),
        )

    def _source_spec(self) -> SourceSpec:
        decoder = self.module.config.decoder
        spec = SourceSpec(
            vocab_size=None,
            feature_dim=decoder.dim,
            max_positions=None,
            bias_heads=decoder.num_heads,
            start_token_id=None,
        )
        if not isinstance(self.module, EncoderDecoder):
            return spec
        encoder = self.module.config.encoder
        spec = dataclasses.replace(spec, start_token_id=self.module.config.decoder_start_token_id)
        if isinstance(encoder, AudioEncoderConfig):
            return dataclasses.replace(
                spec,
                feature_dim=encoder.num_mel_bins,
                max_positions=encoder.max_frames,
                stride=encoder.frames_per_position,
                is_audio=True,
            )
        return dataclasses.replace(spec, vocab_size=encoder.vocab_size, max_positions=encoder.max_positions)

    def prefill_cache(
        self,
        token_ids: Int[Array, "batch length"],
        lengths: Int[Array, " batch"],
        source: Source | None,
        capacity: Capacity,
    ) -> Any:
        decoder = decoder_of(self.module)
        sizes = {"max_sequence_length": capacity.prompt + capacity.steps, "prompt_capacity": capacity.prompt}
        if source is None:
            return decoder.prefill_states(token_ids, lengths=lengths, **sizes)
        encoded = self._encoded(source)

        def prefill(token_ids: Array, features: Any, biases: Any) -> Any:
            return decoder.prefill_states(
                token_ids,
                lengths=lengths,
                cross_attention_data=features,
                cross_attention_lengths=encoded.lengths,
                cross_attention_logit_biases=biases,
                **sizes,
            )

        # The source is read at its own width, and only then is the cache widened. Segment 0 is padding.
        positions = self._source_spec().positions_of(capacity.source)
        wide_features = _with_size(encoded.values, 1, positions)
        wide_biases = None if encoded.biases is None else _with_size(encoded.biases, 3, positions)
        wide = jax.eval_shape(prefill, token_ids[:, :0], wide_features, wide_biases)
        return jax.tree.map(_padded_like, prefill(token_ids, encoded.values, encoded.biases), wide)

    def restart_cache(self, cache: Any, lengths: Int[Array, " batch"], capacity: Capacity) -> Any:
        limit = min(capacity.prompt + capacity.steps, self.spec.max_positions or UNLIMITED)
        return cache.replace(time_step=lengths, max_length=jnp.full_like(lengths, limit))

    def extend_cache(self, cache: Any, token_ids: Int[Array, "batch length"], lengths: Int[Array, " batch"]) -> Any:
        decoder = decoder_of(self.module)
        # Short chunks waste little on padding, as long as all the rows together keep the products busy.
        chunk_size = max(platform.current().prefill_tokens // (4 * len(lengths)), _SHORTEST_CHUNK)
        return feed_in_chunks(decoder, cache, checked_feed(decoder, cache, token_ids, lengths), chunk_size=chunk_size)

    def _encoded(self, source: Source) -> Source:
        """The source as cross-attention reads it."""
        values = jnp.asarray(source.values)
        is_for_encoder = self._source_spec().is_audio or jnp.issubdtype(values.dtype, jnp.integer)
        if not isinstance(self.module, EncoderDecoder) or not is_for_encoder:
            return source
        features = self.module.encode(values, lengths=source.lengths)
        biases = None if source.biases is None else jnp.asarray(source.biases)[..., : features.shape[1]]
        return Source(features, self.module.encoded_lengths(source.lengths), biases)

    def extend_step(
        self, cache: Any, token_ids: Int[Array, "rows length"], /, *, lengths: Int[Array, " rows"] | None = None
    ) -> tuple[Any, Float[Array, "rows length vocab"]]:
        cache, logits = self.module.extend_step(cache, token_ids, lengths=lengths)
        return cache, gathered(logits)

    def observe_step(
        self, cache: Any, token_ids: Int[Array, "rows 1"]
    ) -> tuple[Any, Float[Array, "rows 1 vocab"], dict[str, Array]]:
        cache, logits, attention = self.module.observe_step(cache, token_ids)
        return cache, gathered(logits), attention


def _with_size(array: Any, axis: int, size: int) -> jax.ShapeDtypeStruct:
    shape = list(array.shape)
    shape[axis] = size
    return jax.ShapeDtypeStruct(shape, array.dtype)


def _padded_like(array: Array, like: jax.ShapeDtypeStruct) -> Array:
    return jnp.pad(array, [(0, wanted - size) for size, wanted in zip(array.shape, like.shape, strict=True)])


def as_model(model: Any) -> Model:
    """Any model that `Generator` takes, under the protocol."""
    if isinstance(model, Decoder | EncoderDecoder):
        return StackModel(model)
    if not hasattr(type(model), "prefill_cache"):
        raise TypeError(
            f"model must be a Decoder, an EncoderDecoder, a StepModel or an Ensemble, got {type(model).__name__}; "
            "wrap your own model's functions in decodax.StepModel"
        )
    return model
