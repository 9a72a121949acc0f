"""A stack that reads log-mel frames through a convolutional front end."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ...configs.models import AudioEncoderConfig
from ..checks import Unchecked, describe, row_lengths
from ..protocol import LayerContext
from ..tokens import Tokens
from ..weights.convolution import Convolution
from .stack import Stack


class AudioEncoder(Stack):
    """Whisper's encoder. Its checkpoints were trained on whole windows, such as `decodax.log_mel` makes."""

    config: AudioEncoderConfig

    def __init__(self, config: AudioEncoderConfig, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32) -> None:
        init = {"rngs": rngs, "dtype": dtype}
        self.first_convolution = Convolution(config.num_mel_bins, config.dim, stride=1, **init)
        self.second_convolution = Convolution(config.dim, config.dim, stride=config.frames_per_position, **init)
        super().__init__(config, **init)

    def positions_of(self, lengths: Int[ArrayLike, " batch"] | Unchecked) -> Int[Array, " batch"]:
        """How many of the output's positions are real, for rows of these many frames."""
        return -(-jnp.asarray(lengths) // self.config.frames_per_position)

    def __call__(
        self,
        frames: Float[ArrayLike, "batch frames bins"] | Unchecked,
        *,
        lengths: Int[ArrayLike, " batch"] | Unchecked | None = None,
        segment_ids: Unchecked | None = None,
        dropout_key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch positions dim"]:
        """Features of rows that are right-padded to `lengths` frames."""
        if segment_ids is not None:
            raise ValueError("audio cannot be packed, since the convolutions would mix its segments; give lengths")
        frames = self._checked(jnp.asarray(frames))
        batch, width, _ = frames.shape
        unpadded = lengths is None
        lengths = row_lengths(lengths, batch, width)
        real = jnp.arange(width)[None] < lengths[:, None]
        x = jax.nn.gelu(self.first_convolution.slide(frames, real), approximate=False)
        x = jax.nn.gelu(self.second_convolution.slide(x, real), approximate=False)
        tokens = Tokens.of(batch, x.shape[1], lengths=self.positions_of(lengths))
        context = LayerContext(tokens=tokens, dropout_key=dropout_key, unpadded=unpadded)
        features, _ = self.transform_features(x, jnp.zeros_like(tokens.real), context)
        return features

    def _checked(self, frames: Array) -> Array:
        bins = self.config.num_mel_bins
        most = self.config.max_frames
        is_floats = jnp.issubdtype(frames.dtype, jnp.floating)
        if not is_floats or frames.ndim != 3 or frames.shape[2] != bins or frames.shape[1] > most:
            raise ValueError(
                f"the source must be floats [batch, up to {most} frames, {bins}], got {describe(frames)}; "
                "make them with decodax.log_mel, or transpose those of transformers"
            )
        return frames
