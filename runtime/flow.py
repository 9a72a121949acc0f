"""Feeds an engine from inputs that arrive over time, and gives their results in order."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..decoding.model import ModelSpec
from .engine.engine import Engine
from .errors import BadInput
from .models.stacks import as_model
from .pipeline import Job, Pipeline
from .results import Result, results_of
from .text.batches import Input
from .text.reading import Reader

# Requests are reordered only within a run this long, so the oldest finish early and make room for more.
_RUN = 64


def _up_to_a_bad_one(
    pipeline: Pipeline, spec: ModelSpec, inputs: Sequence[Input], first: int
) -> tuple[Job, BadInput | None]:
    try:
        return pipeline.prepare(spec, inputs, first), None
    except BadInput as error:
        return pipeline.prepare(spec, inputs[: error.index - first], first), error


def results_in_order(pipeline: Pipeline, model: Any, inputs: Iterable[Input], first: int) -> Iterator[list[Result]]:
    """Each input's results. All that comes before a bad input, or before a failure to read one, is still answered."""
    spec = as_model(model).spec
    pipeline.configs(spec, 0)
    finished: dict[int, list[Result]] = {}
    engine: Engine | None = None
    bad: BadInput | None = None
    taken = first
    due = first
    with contextlib.ExitStack() as stack:
        reader = stack.enter_context(Reader(inputs))
        while due < taken or not (bad or reader.is_exhausted):
            if not bad and (arrived := reader.take(wait=due == taken)):
                job, bad = _up_to_a_bad_one(pipeline, spec, arrived, taken)
                taken += len(job.requests)
                for start in range(0, len(job.requests), _RUN):
                    engine = engine or stack.enter_context(pipeline.engine(model, job.plan))
                    engine.submit(job.requests[start : start + _RUN])
            for answer in engine.advance() if engine and engine.unanswered else ():
                finished[answer.request.index] = results_of(answer, pipeline.text)
            while due in finished:
                reader.answered()
                yield finished.pop(due)
                due += 1
        if error := bad or reader.error:
            raise error
