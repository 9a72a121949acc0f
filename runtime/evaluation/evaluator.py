"""Decodes a fixed set of examples with whatever weights it is given, and scores the outputs."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import tokenizers
from jax.sharding import Mesh

from ...configs.search import Search, as_tuple
from ...decoding.plan import Plan
from ...decoding.prefixes import token_list
from ...layers.models.whole import Model, check_model
from ..engine import scheduler
from ..engine.devices import check_mesh, outside_mesh, replicas
from ..engine.shapes import Request
from ..planner import Planner, whole_tokenizer
from ..progress import with_progress
from ..results import text_of
from ..text.inputs import as_batch
from .metrics import Metric, build_metric, check_metrics
from .processes import from_all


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
    """`requests` are this process's, and `size` counts every process's examples."""

    config: Search
    plan: Plan
    requests: list[Request]
    size: int
    metrics: list[Metric]


class Evaluator:
    """Call it with a model at any training step. Only the first call tokenises and compiles.

    Args:
        tokenizer: Without one, sources and references are token ids, and the texts compared are ids joined by spaces.
        sources: As the inputs of `Generator.generate`. Processes may each give the whole set, or a shard of it.
            A source of None, as a file's blank line is, gets an empty output.
        references: For each source, a text, a list of token ids, or a list of several.
        metrics: "bleu", "chrf", "rouge", "exact_match", or `function(hypotheses, references)`, which returns a number
            or a dict of them.
        bleu_tokenizer: "13a", "intl", "zh", "char" or "none". By default, it suits the references' script.
        defaults: As for `Generator`, like the other arguments. Unless they or the search say otherwise, EOS is the
            token with which the tokenizer closes a text.
    """

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer | None,
        sources: Iterable[Any],
        references: Iterable[Any],
        config: Search | None = None,
        *,
        metrics: str | Sequence[str | Callable[..., Any]] = ("bleu",),
        bleu_tokenizer: str | None = None,
        defaults: Mapping[str, Any] | None = None,
        tokenizer_config: Mapping[str, Any] | None = None,
        mesh: Mesh | None = None,
        decoder_prefix: str | Sequence[int] | None = None,
        truncate: bool = False,
        seed: int | None = None,
        slots: int | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> None:
        self._tokenizer, self._mesh, self._slots, self._progress = whole_tokenizer(tokenizer), mesh, slots, progress
        self._examples = _plain(as_batch(sources)), _plain(as_batch(references))
        if len(self._examples[0]) != len(self._examples[1]):
            raise ValueError(f"there are {len(self._examples[0])} sources and {len(self._examples[1])} references")
        self._wanted = [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics)
        check_metrics(self._wanted, bleu_tokenizer)
        self._bleu_tokenizer = bleu_tokenizer
        check_mesh(mesh)
        self._defaults = _closing_token(self._tokenizer) | dict(defaults or {})
        self._tokenizer_config, self._config, self._options = dict(tokenizer_config or {}), config, options
        self._prefix, self._truncate, self._seed = decoder_prefix, truncate, seed
        self._prepared: dict[Any, _Prepared] = {}

    @outside_mesh
    def __call__(self, model: Model) -> Evaluation:
        check_model(model)
        start = time.perf_counter()
        if model.config not in self._prepared:
            self._prepared = {model.config: self._prepare(model)}
        config, plan, requests, size, metrics = self._prepared[model.config]
        ranked, reasons = [[""]] * size, [""] * size
        for index, several, reason in self._decode(model, config, plan, requests):
            ranked[index], reasons[index] = several, reason
        texts = [several[0] for several in ranked]
        found = Evaluation(examples=len(texts), cut=reasons.count("length") + reasons.count("context"))
        found["failed"] = reasons.count("dead_end") + reasons.count("nan")
        found.signatures, found.hypotheses, found.finish_reasons, found.config = {}, texts, reasons, config
        found.n_best = ranked
        for figures, signatures in (metric(texts) for metric in metrics):
            if taken := figures.keys() & {*found, "seconds"}:
                raise ValueError(
                    f"two figures are named {min(taken)!r}; have your metric return a dict of its own names"
                )
            found.update(figures)
            found.signatures |= signatures
        found["seconds"] = time.perf_counter() - start
        return found

    def _prepare(self, model: Model) -> _Prepared:
        """Every process checks all the examples, so a bad one stops them all."""
        sources, references, mine = _whole_set(*self._examples)
        planner = Planner(model.config, self._tokenizer, self._defaults, self._tokenizer_config)
        [config], prefixes = planner.configs(self._config, self._options, 1), [self._prefix] * len(sources)
        if config.output_metrics or config.output_attentions or getattr(config, "return_live", False):
            raise ValueError("an evaluation keeps only texts; for metrics, attentions or live beams, use Generator")
        blank = {index for index, source in enumerate(sources) if source is None}
        stand_ins = [[0] if source is None else source for source in sources]
        plan, requests = planner.searches(
            stand_ins, self._config, self._options, prefixes, self._truncate, self._seed, None
        )
        texts = [
            [self._text(one, config, f"reference {index}") for one in as_batch(given) or [[]]]
            for index, given in enumerate(references)
        ]
        as_given = texts if any(len(several) > 1 for several in texts) else [text for [text] in texts]
        requests = [request for request in requests[mine] if request.index not in blank]
        metrics = [build_metric(metric, texts, as_given, self._bleu_tokenizer) for metric in self._wanted]
        return _Prepared(config, plan, requests, len(sources), metrics)

    def _text(self, item: Any, config: Search, name: str) -> str:
        if isinstance(item, str):
            return item
        tokens = token_list(item, name)
        tokens = tokens[:-1] if tokens and tokens[-1] in as_tuple(config.eos_token_id) else tokens
        return " ".join(map(str, tokens)) if self._tokenizer is None else text_of(tokens, self._tokenizer) or ""

    def _decode(
        self, model: Model, config: Search, plan: Plan, requests: list[Request]
    ) -> list[tuple[int, list[str], str]]:
        """The index, texts and finish reason of every process's examples."""
        copies, rows = replicas(_for_evaluation(model), self._mesh), []
        try:
            finished = scheduler.decode(copies, plan, requests, self._slots)
            for index, found in with_progress(finished, len(requests), self._progress):
                outputs = zip(found.tokens, found.lengths, strict=True)
                texts = [self._text(tokens[:length], config, "an output") for tokens, length in outputs]
                rows.append((index, texts, found.finish_reason[0]))
        except Exception as error:
            from_all(repr(error))  # The others would wait for ever.
            raise
        shares = from_all(rows)
        for process, share in enumerate(shares):
            if isinstance(share, str):
                raise RuntimeError(f"evaluation failed in process {process}: {share}")
        return [tuple(row) for share in shares for row in share]


def _plain(value: Any) -> Any:
    """Arrays as lists, which can be compared and sent."""
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _closing_token(tokenizer: tokenizers.Tokenizer | None) -> dict[str, int]:
    encoding = None if tokenizer is None else tokenizer.encode("a")
    closed = encoding is not None and len(encoding.ids) > 1 and encoding.special_tokens_mask[-1]
    return {"eos_token_id": encoding.ids[-1]} if encoding and closed else {}


def _whole_set(sources: list[Any], references: list[Any]) -> tuple[list[Any], list[Any], slice]:
    """All the processes' examples, and the ones that this process decodes."""
    shards, process = from_all([sources, references]), jax.process_index()
    mine = slice(process, None, len(shards))
    if any(shard != shards[0] for shard in shards):
        start = sum(len(shard[0]) for shard in shards[:process])
        mine = slice(start, start + len(sources))
        sources, references = ([item for shard in shards for item in shard[side]] for side in (0, 1))
    if not sources:
        raise ValueError("there are no examples to evaluate")
    return sources, references, mine


def _for_evaluation(model: Model) -> Model:
    """A view of the same weights, with the dropout of users' own layers off."""
    # Restoring a checkpoint pins weights to their device, and JAX compiles apart for pinned and unpinned ones.
    view = jax.tree.map(lambda leaf: jax.device_put(leaf, getattr(leaf, "sharding", jax.local_devices()[0])), model)
    view.eval()
    return view
