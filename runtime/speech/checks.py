"""Whisper's checks of a window's text."""

import math
import statistics
import zlib
from typing import NamedTuple

from ...configs.speech import Transcription
from ..results import Result


class Verdict(NamedTuple):
    """How a try fared. Of two verdicts, the greater is the better."""

    has_text: bool
    is_varied: bool
    is_confident: bool
    confidence: float

    @property
    def passes(self) -> bool:
        return self.has_text and self.is_varied and self.is_confident

    @property
    def may_be_silence(self) -> bool:
        return not (self.has_text and self.is_confident)


def judge(result: Result, settings: Transcription) -> Verdict:
    """Checks that a result has text, does not repeat itself, and is likely enough."""
    text = (result.text or "").strip().encode()
    confidence = statistics.fmean(result.token_log_probs) if result.tokens else -math.inf
    most_ratio = settings.compression_ratio_threshold
    return Verdict(
        has_text=bool(text),
        is_varied=most_ratio is None or len(text) <= most_ratio * len(zlib.compress(text)),
        is_confident=settings.logprob_threshold is None or confidence >= settings.logprob_threshold,
        confidence=confidence,
    )
