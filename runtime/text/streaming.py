"""One input's text, piece by piece as it is decoded."""

from collections.abc import Iterator
from typing import Any

from ..engine.devices import outside_mesh, replicas
from ..engine.scheduler import lanes_for
from ..models.stacks import as_model
from ..pipeline import Job, Pipeline
from ..results import Result, results_of
from .joins import settled


class TextStream(Iterator[str]):
    """Pieces that join into the best result's text. After the last, `results` holds what `generate` would give."""

    def __init__(self, pipeline: Pipeline, model: Any, job: Job) -> None:
        replica = replicas(as_model(model), pipeline.mesh)[0]
        self._lane = next(lanes_for(replica, job.plan, job.requests, slots=1, threads=1))
        self._pipeline = pipeline
        [self._request] = job.requests
        self._sent = 0
        self.results: list[Result] = []

    @outside_mesh
    def _text_after_a_step(self) -> str:
        if answers := self._lane.advance(once=True):
            self.results = results_of(answers[0], self._pipeline.text)
            return self.results[0].text or ""
        vocabulary = self._pipeline.tokenizer.vocabulary
        assert vocabulary is not None
        return settled(vocabulary, self._pipeline.text(self._request, self._lane.agreed(0)) or "")

    def __next__(self) -> str:
        while not self.results:
            if piece := self._text_after_a_step()[self._sent :]:
                self._sent += len(piece)
                return piece
        raise StopIteration
