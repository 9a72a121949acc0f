"""Runs a job's recordings side by side. Each has one window in an engine at a time."""

import collections
import contextlib
import dataclasses
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

from ...configs.speech import SAMPLE_RATE
from ...layers.kernels import platform
from ..engine.devices import outside_mesh, replicas
from ..engine.engine import Engine
from ..engine.requests import Request
from ..models.stacks import as_model
from ..progress import seconds_bar
from ..results import Result, results_of
from .audio import BadAudio, expected_seconds
from .job import SpeechJob
from .listener import Listener
from .recording import Attempt, Recording, Wanted
from .transcript import Transcript


class _Started(NamedTuple):
    recording: Recording
    searches: Generator[Attempt, Any, Transcript]


def _total_seconds(wanted: Sequence[Wanted], strict: bool) -> float | None:
    """How long the recordings say that they are. If `strict`, one that cannot be opened is refused at once."""
    lengths = []
    for one in wanted:
        try:
            lengths.append(expected_seconds(one.audio))
        except BadAudio as problem:
            if strict:
                raise ValueError(f"{one.name} {problem}") from problem
    return None if None in lengths else sum(lengths)


class _Transcriber(contextlib.ExitStack):
    """The recordings that are under way, and an engine each for first tries and for retries."""

    def __init__(self, job: SpeechJob, model: Any, indices: Sequence[int]) -> None:
        super().__init__()
        self._job = job
        self._decoder = model.decoder
        copies = outside_mesh(replicas)(as_model(model), job.pipeline.mesh)
        self._listener = Listener(copies, model.config.encoder)
        call = job.pipeline.call
        slots = platform.current().speech_slots if call.slots is None else call.slots
        self._pipeline = dataclasses.replace(job.pipeline, call=dataclasses.replace(call, slots=slots))
        self._most_started = slots * len(copies)
        self._waiting = collections.deque(indices)
        self._started: dict[int, _Started] = {}
        self._engines: dict[bool, Engine] = {}
        self._requests: dict[bool, list[Request]] = collections.defaultdict(list)
        self._finished_seconds = 0.0
        self.finished: dict[int, Transcript] = {}
        self._engine(is_retry=False)
        self.callback(self._close_files)

    @property
    def seconds(self) -> float:
        """How much audio is accounted for."""
        return self._finished_seconds + sum(one.recording.position for one in self._started.values()) / SAMPLE_RATE

    def advance(self) -> None:
        """Decodes for a moment, and moves on each recording whose search has ended."""
        while self._waiting and len(self._started) < self._most_started:
            index = self._waiting.popleft()
            recording = Recording(self._job.wanted[index], self._job.shared, self._listener)
            self._started[index] = _Started(recording, recording.searches())
            self._resume(index, None)
        while self._requests:
            is_retry, requests = self._requests.popitem()
            self._engine(is_retry).submit(requests)
        for engine in self._engines.values():
            for answer in engine.advance() if engine.unanswered else ():
                results = results_of(answer, lambda _, tokens: self._job.shared.text_of(list(tokens)))
                self._resume(answer.request.index, results)

    def _resume(self, index: int, results: list[Result] | None) -> None:
        try:
            attempt = self._started[index].searches.send(results)
        except StopIteration as end:
            del self._started[index]
            self.finished[index] = end.value
            self._finished_seconds += end.value.duration
        else:
            self._requests[attempt.number > 0].append(self._job.searches.request(index, attempt))

    def _engine(self, is_retry: bool) -> Engine:
        if is_retry not in self._engines:
            engine = self._pipeline.engine(self._decoder, self._job.searches.plan(is_retry))
            self._engines[is_retry] = self.enter_context(engine)
        return self._engines[is_retry]

    def _close_files(self) -> None:
        for started in self._started.values():
            started.searches.close()


def transcripts(job: SpeechJob, model: Any, strict: bool, indices: Sequence[int] | None = None) -> Iterator[Transcript]:
    """The transcripts of the recordings with these indices, or of all, in order."""
    indices = range(len(job.wanted)) if indices is None else indices
    total = _total_seconds([job.wanted[index] for index in indices], strict)
    with _Transcriber(job, model, indices) as transcriber, seconds_bar(total, job.pipeline.call.progress) as bar:
        for index in indices:
            while index not in transcriber.finished:
                transcriber.advance()
                bar.update(round(transcriber.seconds) - bar.n)
            transcript = transcriber.finished.pop(index)
            if strict and transcript.error:
                raise ValueError(transcript.error)
            yield transcript
