"""Runs a speech model outside the engine: its encoder, once for all of a window's tries, and its first step."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...decoding.bounded import bounded_jit
from ...decoding.partition import Partitioned
from ...layers.sharding import gathered
from ..engine.devices import Replica, outside_mesh
from .audio import Samples
from .features import log_mel

Encoded = Float[np.ndarray, "positions dim"]


@bounded_jit()
def _encode(model: Partitioned, frames: Float[Array, "frames bins"]) -> Float[Array, "positions dim"]:
    return model.whole().module.encode(frames[None])[0]


@bounded_jit()
def _first_step(model: Partitioned, encoded: Array, start: Int[Array, ""]) -> Float[Array, " vocab"]:
    logits = model.whole().module.decoder(jnp.reshape(start, (1, 1)), cross_attention_data=encoded[None])
    return jax.nn.softmax(gathered(logits)[0, 0])


class Listener:
    """Takes turns among the copies of an encoder-decoder whose encoder has this config."""

    def __init__(self, replicas: Sequence[Replica], config: Any) -> None:
        self._models = itertools.cycle([replica.model for replica in replicas])
        self._config = config

    @outside_mesh
    def encode(self, samples: Samples) -> Encoded:
        """The encoder's output for a window."""
        frames = log_mel(samples, self._config.num_mel_bins, self._config.max_frames)
        return np.asarray(_encode(next(self._models), frames))

    @outside_mesh
    def first_probabilities(self, encoded: Encoded, start: int) -> Float[np.ndarray, " vocab"]:
        """What follows the start token alone: the window's language, or <|nospeech|>."""
        return np.asarray(_first_step(next(self._models), encoded, np.int32(start)))
