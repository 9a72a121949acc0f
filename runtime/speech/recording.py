"""Transcribes one recording, window by window. It asks for each search, so that many can share an engine."""

import dataclasses
import functools
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np

from ...configs.speech import SAMPLE_RATE, Transcription
from ..results import Result
from . import activity, timing
from .audio import AudioReader, BadAudio, Samples
from .checks import Verdict, is_made_up, judge
from .listener import Encoded, Listener
from .prefixes import SpecialTokens
from .transcript import Segment, Transcript, Window

# Text that took more than this is too doubtful to lead the next window, and such a try goes without earlier text.
_HOTTEST_CONDITIONING = 0.5


class Attempt(NamedTuple):
    """A search that a recording asks for. `start` is its window's first sample, and `number` is 0 for the first try."""

    encoded: Encoded
    prefix: list[int]
    start: int
    number: int


class _Try(NamedTuple):
    verdict: Verdict
    results: list[Result]
    temperature: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wanted:
    """One input: its path or samples, what errors call it, and its own options."""

    audio: Any
    name: str
    language: str | None
    task: str
    prompt: list[int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shared:
    """What all the recordings of a call have in common.

    Attributes:
        window: In samples.
        most_earlier: How many tokens a prompt and the earlier text may have together.
        text_of: Writes the text among some tokens.
    """

    settings: Transcription
    special: SpecialTokens
    window: int
    most_earlier: int
    text_of: Callable[[list[int]], str]


class Recording:
    """`searches` yields each search that it needs, is sent the results, and returns the transcript.

    Attributes:
        position: How many samples are accounted for.
    """

    def __init__(self, wanted: Wanted, shared: Shared, listener: Listener) -> None:
        self._wanted = wanted
        self._shared = shared
        self._settings = shared.settings
        self._special = shared.special
        self._listener = listener
        self._language = wanted.language
        self._timestamps = shared.settings.timestamps
        self._earlier: list[int] = []
        self._texts: list[str] = []
        self._segments: list[Segment] = []
        self._windows: list[Window] = []
        self.position = 0

    def searches(self) -> Generator[Attempt, list[Result], Transcript]:
        error = None
        try:
            with AudioReader(self._wanted.audio) as reader:
                # One sample more shows whether the recording goes on.
                while not self._has_stopped and len(samples := reader.read(self.position, self._shared.window + 1)):
                    self.position += yield from self._advance(samples)
        except BadAudio as problem:
            error = f"{self._wanted.name} {problem}"
        return Transcript(
            text="".join(self._texts).strip(),
            segments=self._segments,
            language=self._language,
            duration=self.position / SAMPLE_RATE,
            windows=self._windows,
            error=error,
        )

    @property
    def _has_stopped(self) -> bool:
        return bool(self._windows) and self._windows[-1].results[0].finish_reason == "stop"

    def _advance(self, samples: Samples) -> Generator[Attempt, list[Result], int]:
        """Skips a pause or decodes a window, and returns how many of the samples that accounts for."""
        goes_on = len(samples) > self._shared.window
        samples = samples[: self._shared.window]
        if self._timestamps is None:
            self._timestamps = goes_on
        changing = activity.changing_blocks(samples)
        start, end = 0, len(samples)
        if self._settings.no_speech_threshold is not None:
            start, end = activity.span_with_sound(changing, len(samples), goes_on)
        if start:
            return start
        is_cut = goes_on and end == len(samples)
        if is_cut and not self._timestamps:
            end = activity.quietest_late_moment(samples)
        heard = timing.Heard(end, changing[: -(-end // activity.BLOCK)], is_cut)
        kept = yield from self._best_try(self._listener.encode(samples[:end]), heard)
        if kept is None:
            # Speech near its end can be drowned in the verdict on the whole, so the second half is heard again.
            return min(end, self._shared.window // 2)
        return self._keep(kept, heard)

    def _best_try(self, encoded: Encoded, heard: timing.Heard) -> Generator[Attempt, list[Result], _Try | None]:
        """The first try that passes the checks, or else the best. None if the window has no speech."""
        special = self._special
        first_step = functools.cache(lambda: self._listener.first_probabilities(encoded, special.start))
        language = self._language or max(special.languages, key=lambda code: first_step()[special.languages[code]])
        seconds_of_sound = heard.sound_between(0, heard.length) / SAMPLE_RATE
        verdict_on = functools.partial(judge, seconds_of_sound=seconds_of_sound, settings=self._settings)
        most_no_speech = self._settings.no_speech_threshold
        tries: list[_Try] = []
        for number, temperature in enumerate([None, *self._settings.retry_temperatures]):
            prefix = special.prefix(self._lead(temperature), language, self._wanted.task, bool(self._timestamps))
            results = yield Attempt(encoded, prefix, self.position, number)
            if results[0].finish_reason == "nan":
                raise BadAudio(f"made the model give NaN after {self.position / SAMPLE_RATE:.1f} s")
            if tries:
                results = sorted(results, key=lambda one: verdict_on(one).rank, reverse=True)[: len(tries[0].results)]
            tries.append(_Try(verdict_on(results[0]), results, temperature))
            if tries[-1].verdict.passes:
                break
            if most_no_speech is not None and first_step()[special.no_speech] > most_no_speech:
                return None
        best = max(tries, key=lambda one: one.verdict.rank)
        if most_no_speech is not None and is_made_up(tries[0].verdict, best.verdict):
            return None
        self._language = language
        return best

    def _lead(self, temperature: float | None) -> list[int]:
        """The prompt, and as much of the latest text as fits beside it."""
        prompt = self._wanted.prompt
        if (temperature or 0) > _HOTTEST_CONDITIONING:
            return prompt
        return prompt + self._earlier[max(len(prompt) + len(self._earlier) - self._shared.most_earlier, 0) :]

    def _keep(self, kept: _Try, heard: timing.Heard) -> int:
        """Adds a window's text, and returns how many samples it accounts for."""
        best = kept.results[0]
        if not self._timestamps:
            text_tokens = [token for token in best.tokens if token < self._special.eos]
            settled = timing.as_they_are([timing.Piece(0, None, text_tokens)], heard.length)
        elif best.finish_reason == "stop":
            settled = timing.as_they_are(timing.pieces_of(best.tokens, self._special), heard.length)
        else:
            settled = timing.settle(timing.pieces_of(best.tokens, self._special), heard)
        for piece in settled.pieces:
            self._add(piece)
        is_trusted = kept.verdict.passes and (kept.temperature or 0) <= _HOTTEST_CONDITIONING
        leads_next = self._settings.condition_on_prev_tokens and is_trusted
        self._earlier = self._earlier[-self._shared.most_earlier :] if leads_next else []
        window = Window(
            start=self._seconds(0),
            end=self._seconds(settled.length),
            results=kept.results,
            retry_temperature=kept.temperature,
        )
        self._windows.append(window)
        return settled.length

    def _add(self, piece: timing.Piece) -> None:
        assert piece.end is not None
        text = self._shared.text_of(piece.tokens)
        if not text.strip():
            return
        self._texts.append(text)
        start = self._seconds(piece.start)
        self._segments.append(
            Segment(start=start, end=self._seconds(piece.end), text=text.strip(), tokens=piece.tokens)
        )
        if self._timestamps:
            opening, closing = self._special.first_timestamp + np.array([piece.start, piece.end]) // timing.TICK
            self._earlier += [int(opening), *piece.tokens, int(closing)]
        else:
            self._earlier += piece.tokens

    def _seconds(self, sample: int) -> float:
        """The time in the recording of one of the present window's samples."""
        return (self.position + sample) / SAMPLE_RATE
