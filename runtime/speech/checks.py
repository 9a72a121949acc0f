"""Whisper's checks of a window's text."""

import math
import statistics
import zlib
from typing import NamedTuple

from ...configs.speech import Transcription
from ..results import Result

# Tokens for a second of sound. Slow speech has five times as many, and what the model makes up for music has fewer.
_SPARSE = 0.5


class Verdict(NamedTuple):
    """How a try fared. `has_ended` is whether the model ended it, and `confidence` is its tokens' mean log-prob."""

    has_words: bool
    is_varied: bool
    is_confident: bool
    is_sparse: bool
    has_ended: bool
    confidence: float

    @property
    def passes(self) -> bool:
        return self.has_words and self.is_varied and self.is_confident

    @property
    def is_endless(self) -> bool:
        """Whether it repeats itself up to the limit. People who repeat themselves come to an end."""
        return not self.is_varied and not self.has_ended

    @property
    def rank(self) -> tuple[bool, bool, bool, float]:
        """Greater for the better try."""
        return self.passes, self.has_words, not self.is_endless, self.confidence


def is_made_up(first: Verdict, best: Verdict) -> bool:
    """Whether a window's first try and its best one are what the model says to sound that is not speech."""
    return (not first.passes and best.is_sparse) or (first.is_endless and not best.is_varied)


def judge(result: Result, seconds_of_sound: float, settings: Transcription) -> Verdict:
    """Checks that a result has words, does not repeat itself, and is likely enough."""
    text = (result.text or "").strip()
    data = text.encode()
    confidence = statistics.fmean(result.token_log_probs) if result.tokens else -math.inf
    most_ratio = settings.compression_ratio_threshold
    has_ended = result.finish_reason == "eos"
    return Verdict(
        has_words=any(map(str.isalnum, text)),
        is_varied=most_ratio is None or len(data) <= most_ratio * len(zlib.compress(data)),
        is_confident=settings.logprob_threshold is None or confidence >= settings.logprob_threshold,
        is_sparse=has_ended and len(result.tokens) < _SPARSE * seconds_of_sound,
        has_ended=has_ended,
        confidence=confidence,
    )
