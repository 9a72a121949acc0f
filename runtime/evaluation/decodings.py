"""The two ways from an evaluation's examples to texts: generating, and transcribing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...configs.search import Search
from ...decoding.model import ModelSpec
from ..pipeline import Job, Pipeline
from ..speech import job as speech_job
from ..speech.transcriber import transcripts
from ..text.batches import Input
from .texts import Texts


class Output(NamedTuple):
    example: int
    texts: list[str]
    finish_reason: str


class Decoding(NamedTuple):
    """`outputs(model)` decodes this process's examples. References that are ids follow their example's prefix."""

    config: Search
    texts: Texts
    prefixes: Mapping[int, list[int]]
    outputs: Callable[[Any], Iterator[Output]]


def generating(
    pipeline: Pipeline, spec: ModelSpec, inputs: Sequence[Input], references: Sequence[Sequence[Any]], mine: range
) -> Decoding:
    """Checks all the inputs, and decodes those whose indices are in `mine`."""
    [config] = pipeline.configs(spec, 1)
    job = pipeline.prepare(spec, [None if given.item is None else given for given in inputs])
    own = Job(job.plan, [request for request in job.requests if request.index in mine])
    texts = Texts.of(pipeline, config, references)

    def outputs(model: Any) -> Iterator[Output]:
        for request, found in pipeline.run(model, own):
            rows = [tokens[:length].tolist() for tokens, length in zip(found.tokens, found.lengths, strict=True)]
            yield Output(request.index, [texts.of_ids(request.prefix, row) for row in rows], found.finish_reason[0])

    return Decoding(config, texts, {request.index: request.prefix for request in job.requests}, outputs)


def transcribing(
    pipeline: Pipeline, model: Any, inputs: Sequence[Input], references: Sequence[Sequence[Any]], mine: range
) -> Decoding:
    """As `generating`, for inputs that are recordings."""
    for name in Input._fields[1:]:
        if any(getattr(given, name) is not None for given in inputs):
            raise ValueError(f"{name} has no effect on transcribing")
    job = speech_job.prepare(pipeline, model, [given.item for given in inputs])
    if (getattr(job.config, "num_return_sequences", None) or 1) > 1:
        raise ValueError("a recording has one transcript; for its windows' other results, use Generator.transcribe")
    own = [index for index in mine if inputs[index].item is not None]

    def outputs(model: Any) -> Iterator[Output]:
        for index, transcript in zip(own, transcripts(job, model, strict=True, indices=own), strict=True):
            yield Output(index, [transcript.text], transcript.finish_reason)

    return Decoding(job.config, Texts.of(job.pipeline, job.config, references), {}, outputs)
