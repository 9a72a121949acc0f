"""One input's text, piece by piece as it is decoded."""

from collections.abc import Iterator
from typing import Any

from ..engine.devices import outside_mesh, replicas
from ..engine.prefill import Prefiller
from ..engine.scheduler import Scheduler
from ..models.stacks import as_model
from ..pipeline import Job, Pipeline
from ..results import Result, results_of
from .joins import settled


class TextStream(Iterator[str]):
    """Pieces that join into the best result's text. After the last, `results` holds what `generate` would give."""

    def __init__(self, pipeline: Pipeline, model: Any, job: Job) -> None:
        replica = replicas(as_model(model), pipeline.mesh)[0]
        self._scheduler = Scheduler(Prefiller(replica, pipeline.kept), job.plan, most_slots=1, stepwise=True)
        self._scheduler.submit(job.requests)
        # Prefilling now refuses at once what does not fit in memory.
        self._scheduler.next_lane([])
        pipeline.kept.trim()
        self._pipeline = pipeline
        [self._request] = job.requests
        self._sent = 0
        self.results: list[Result] = []

    @outside_mesh
    def _text_after_a_step(self) -> str:
        lane = self._scheduler.next_lane([])
        assert lane is not None
        lane.advance()
        if answers := lane.collect():
            self.results = results_of(answers[0], self._pipeline.text)
            return self.results[0].text or ""
        vocabulary = self._pipeline.tokenizer.vocabulary
        assert vocabulary is not None
        return settled(vocabulary, self._pipeline.text(self._request, lane.agreed(0)) or "")

    def __next__(self) -> str:
        while not self.results:
            if piece := self._text_after_a_step()[self._sent :]:
                self._sent += len(piece)
                return piece
        raise StopIteration
