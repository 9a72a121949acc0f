"""Settings for transcribing, and the audio that Whisper reads."""

import dataclasses

from .base import Config
from .serialization import register

SAMPLE_RATE = 16_000
# In samples.
FRAME_LENGTH = 400
FRAME_STEP = 160


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class TimestampRules(Config):
    """A processor: each piece of text stands between two timestamps, and those never go back.

    It leaves a row alone whose prefix ends with <|notimestamps|>.

    Attributes:
        no_timestamps_token_id: The ids above it are the timestamps, from 0 seconds on.
        eos_token_id: The ids below it are text.
        max_initial_timestamp_index: The latest timestamp to start with. None allows any.
    """

    no_timestamps_token_id: int
    eos_token_id: int
    max_initial_timestamp_index: int | None = 50

    def validate(self) -> None:
        self._at_least(0, "eos_token_id", "max_initial_timestamp_index")
        self._at_least(self.eos_token_id + 1, "no_timestamps_token_id")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transcription(Config):
    """How a recording is divided into windows, and how each one's text is checked. None turns a check off.

    Attributes:
        timestamps: Whether the model times its segments. By default, it does for recordings longer than a window.
        condition_on_prev_tokens: Whether a window is told the text before it.
        compression_ratio_threshold: Text that zlib shrinks by more than this repeats itself, and is tried again.
        logprob_threshold: Text whose tokens have a lower mean log-prob is tried again.
        no_speech_threshold: A window whose try fails is silence if <|nospeech|> is likelier than this. With None,
            nothing is taken for silence, not even steady sound.
        retry_temperatures: Those of the further tries, in order.
    """

    timestamps: bool | None = None
    condition_on_prev_tokens: bool = True
    compression_ratio_threshold: float | None = 2.4
    logprob_threshold: float | None = -1.0
    no_speech_threshold: float | None = 0.6
    retry_temperatures: tuple[float, ...] = (0.2, 0.4, 0.6, 0.8, 1.0)

    def validate(self) -> None:
        self._positive("compression_ratio_threshold")
        self._at_most(0, "logprob_threshold")
        self._at_least(0, "no_speech_threshold")
        self._at_most(1, "no_speech_threshold")
        if any(temperature <= 0 for temperature in self.retry_temperatures):
            raise ValueError(f"retry_temperatures must be above 0, got {self.retry_temperatures}")
