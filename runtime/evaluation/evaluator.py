"""Decodes a fixed set of examples with whatever weights it is given, and scores the outputs."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...configs.search import Search
from ...decoding.model import ModelSpec
from ..engine.devices import check_mesh, outside_mesh
from ..models.stacks import as_model
from ..pipeline import Call, Pipeline
from ..speech import job as speech_job
from ..text.batches import Input, as_batch, inputs_of, is_features
from ..text.tokenizer import LazyTokenizer
from .decodings import Decoding, Output, generating, transcribing
from .metrics import Metric, build_metric, check_metrics
from .processes import from_all, whole_set

# An evaluation keeps only texts.
_UNUSED_OUTPUTS = ("output_metrics", "output_attentions", "return_live")


class Evaluation(dict[str, float]):
    """Each metric's figures, and `examples`, `seconds`, `cut` (by a length limit) and `failed` (dead ends and NaN).

    Attributes:
        signatures: sacrebleu's, by metric.
        hypotheses: The best output for each example, in order; `finish_reasons` says why each ended.
        n_best: Each example's `num_return_sequences` outputs, of which only the first is scored.
        config: The search that was run, with the defaults filled in.
    """

    signatures: dict[str, str]
    hypotheses: list[str]
    finish_reasons: list[str]
    n_best: list[list[str]]
    config: Search


class _Prepared(NamedTuple):
    """What the first call works out. `size` counts the examples of all the processes."""

    spec: ModelSpec
    decoding: Decoding
    size: int
    metrics: list[Metric]


class Evaluator:
    """Call it with any model that `Generator` takes, at any training step. Only the first call tokenises and compiles.

    Args:
        tokenizer: Without one, sources and references are token ids, and the texts compared are ids joined by spaces.
        sources: As the inputs of `Generator.generate`. Processes may each give the whole set, or a shard of it.
            A source of None, as a file's blank line is, gets an empty output. For Whisper, they are those of
            `Generator.transcribe`, whose options then hold too.
        references: For each source, a text, a list of token ids, or a list of several.
        metrics: "bleu", "chrf", "rouge", "exact_match", "wer", "cer", or `function(hypotheses, references)`, which
            returns a number or a dict of them.
        bleu_tokenizer: "13a", "intl", "zh", "char" or "none". By default, it suits the references' script.
        defaults: As for `Generator`, like the other arguments. Unless they or the search say otherwise, EOS is the
            token with which the tokenizer closes a text.

    >>> evaluate = Evaluator(tokenizer, sources, references, num_beams=4)
    >>> evaluate(model)["bleu"]
    """

    def __init__(
        self,
        tokenizer: Any,
        sources: Any,
        references: Any,
        config: Any = None,
        *,
        metrics: Any = ("bleu",),
        bleu_tokenizer: str | None = None,
        defaults: Mapping[str, Any] | None = None,
        tokenizer_config: Mapping[str, Any] | None = None,
        mesh: Any = None,
        decoder_prefix: Any = None,
        cross_attention_data: Any = None,
        cross_attention_logit_biases: Any = None,
        **options: Any,
    ) -> None:
        if isinstance(config, list | tuple):
            raise TypeError("an evaluation takes one config for all its examples, got a list")
        sources = as_batch(sources)
        prefixes = [decoder_prefix] * len(sources)
        self._inputs = inputs_of(sources, prefixes, cross_attention_data, cross_attention_logit_biases)
        self._references = as_batch(references)
        if len(sources) != len(self._references):
            raise ValueError(f"there are {len(sources)} sources and {len(self._references)} references")
        self._metrics = [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics)
        self._bleu_tokenizer = bleu_tokenizer
        check_metrics(self._metrics, bleu_tokenizer)
        check_mesh(mesh)
        self._pipeline = Pipeline(
            tokenizer=LazyTokenizer(tokenizer).under(tokenizer_config or {}),
            defaults={name: value for name, value in (defaults or {}).items() if name not in _UNUSED_OUTPUTS},
            mesh=mesh,
            call=Call.of(config, **options),
            reserves_steps=True,
        )
        self._prepared: _Prepared | None = None

    @outside_mesh
    def __call__(self, model: Any) -> Evaluation:
        start = time.perf_counter()
        spec = as_model(model).spec
        if self._prepared is None or self._prepared.spec != spec:
            self._prepared = self._prepare(model, spec)
        found = _evaluation(self._prepared, _outputs(self._prepared, model))
        found["seconds"] = time.perf_counter() - start
        return found

    def _prepare(self, model: Any, spec: ModelSpec) -> _Prepared:
        """Every process checks all the examples, so a bad one stops them all."""
        examples, mine = whole_set(list(zip(self._inputs, self._references, strict=True)))
        if not examples:
            raise ValueError("there are no examples to evaluate")
        inputs = [Input(*given) for given, _ in examples]
        references = [as_batch(given) or [[]] for _, given in examples]
        pipeline = _ending_as_texts_do(self._pipeline)
        if speech_job.reads_audio(model) and not any(is_features(given.item) for given in inputs):
            decoding = transcribing(pipeline, model, inputs, references, mine)
        else:
            decoding = generating(pipeline, spec, inputs, references, mine)
        if any(getattr(decoding.config, name, False) for name in _UNUSED_OUTPUTS):
            raise ValueError("an evaluation keeps only texts; for metrics, attentions or live beams, use Generator")
        wanted = [
            [decoding.texts.reference(index, decoding.prefixes.get(index, []), one) for one in several]
            for index, several in enumerate(references)
        ]
        as_given = wanted if any(len(several) > 1 for several in wanted) else [text for [text] in wanted]
        metrics = [build_metric(metric, wanted, as_given, self._bleu_tokenizer) for metric in self._metrics]
        return _Prepared(spec=spec, decoding=decoding, size=len(examples), metrics=metrics)


def _ending_as_texts_do(pipeline: Pipeline) -> Pipeline:
    """The pipeline with the tokenizer's closing token, if it has one, as the default EOS."""
    vocabulary = pipeline.tokenizer.vocabulary
    frame = None if vocabulary is None else vocabulary.frame()
    if frame is None or not frame.closing:
        return pipeline
    return dataclasses.replace(pipeline, defaults={"eos_token_id": frame.closing[-1], **pipeline.defaults})


def _outputs(prepared: _Prepared, model: Any) -> list[Output]:
    """Those of every process's examples."""
    try:
        own = list(prepared.decoding.outputs(model))
    except Exception as error:
        from_all(repr(error))  # The others would wait for ever.
        raise
    shares = from_all(own)
    for process, share in enumerate(shares):
        if isinstance(share, str):
            raise RuntimeError(f"evaluation failed in process {process}: {share}")
    return [Output(*output) for share in shares for output in share]


def _evaluation(prepared: _Prepared, outputs: list[Output]) -> Evaluation:
    n_best = [[""] for _ in range(prepared.size)]
    reasons = [""] * prepared.size
    for output in outputs:
        n_best[output.example] = output.texts
        reasons[output.example] = output.finish_reason
    found = Evaluation(
        examples=prepared.size,
        cut=reasons.count("length") + reasons.count("context"),
        failed=reasons.count("dead_end") + reasons.count("nan"),
    )
    found.config = prepared.decoding.config
    found.n_best = n_best
    found.hypotheses = [texts[0] for texts in n_best]
    found.finish_reasons = reasons
    found.signatures = {}
    for metric in prepared.metrics:
        figures, signatures = metric(found.hypotheses)
        if taken := figures.keys() & {*found, "seconds"}:
            raise ValueError(f"two figures are named {min(taken)!r}; have your metric return a dict of its own names")
        found.update(figures)
        found.signatures |= signatures
    return found
