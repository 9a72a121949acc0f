"""What transcribing gives."""

import dataclasses

from ..results import Result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Segment:
    """A piece of text, and when it is spoken, in seconds. `tokens` are those of the text alone."""

    start: float
    end: float
    text: str
    tokens: list[int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Window:
    """The search that was kept for a stretch of audio.

    Attributes:
        end: Up to where its text is used. The model may have heard more.
        results: As `generate` gives them, timestamps and EOS among their tokens. The first one is used.
        retry_temperature: None if the first try was kept.
    """

    start: float
    end: float
    results: list[Result]
    retry_temperature: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transcript:
    """One recording's text. Its segments and silences cover all of its `duration`, in seconds.

    Attributes:
        language: A code such as "en". None if it was to be detected, and there is no speech.
        windows: The searches that the text comes from.
        error: With `strict=False`, why the recording could not be read to its end. The rest is what came before.
    """

    text: str
    segments: list[Segment]
    language: str | None
    duration: float
    windows: list[Window]
    error: str | None = None

    @property
    def tokens(self) -> list[int]:
        """The ids of the text, without timestamps and EOS."""
        return [token for segment in self.segments for token in segment.tokens]

    @property
    def silences(self) -> list[tuple[float, float]]:
        """The start and end of each stretch in which no speech was found."""
        starts = [0.0, *(segment.end for segment in self.segments)]
        ends = [*(segment.start for segment in self.segments), self.duration]
        return [(start, end) for start, end in zip(starts, ends, strict=True) if start < end]

    @property
    def finish_reason(self) -> str:
        """The first reason other than "eos" for which a window's search ended, or else "eos"."""
        reasons = (window.results[0].finish_reason for window in self.windows)
        return next((reason for reason in reasons if reason != "eos"), "eos")
