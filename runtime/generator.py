"""Text in, text out."""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ..configs.search import Search
from ..decoding.plan import Plan
from ..layers.models.whole import Model, check_model
from ..pretrained import checkpoint
from .engine import scheduler, scoring
from .engine.devices import check_mesh, outside_mesh, replicas
from .engine.shapes import Request
from .planner import BadInput, Planner, whole_tokenizer
from .progress import with_progress
from .results import Result, results_of, text_of
from .text.inputs import as_batch, windows
from .text.streaming import TextStream


class Generator:
    """Generates with a model, which may be replaced or trained between calls without a new compile.

    Args:
        model: A `Decoder` or an `EncoderDecoder`.
        tokenizer: Without one, inputs are token ids and results have no text.
        defaults: Search options, as in generation_config.json; most models want at least `eos_token_id`.
        tokenizer_config: As in tokenizer_config.json; chat needs its `chat_template`.
        mesh: Heads and hidden features are split over its axis named "model", and rows over the others.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: tokenizers.Tokenizer | None = None,
        *,
        defaults: Mapping[str, Any] | None = None,
        tokenizer_config: Mapping[str, Any] | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        check_model(model)
        check_mesh(mesh)
        self.model, self.tokenizer, self.mesh = model, whole_tokenizer(tokenizer), mesh
        self.defaults, self.tokenizer_config = dict(defaults or {}), dict(tokenizer_config or {})
        self._source_fields: dict[str, Any] = {}
        self._unused_defaults: dict[str, Any] = {}

    def generate(
        self,
        inputs: str | Iterable[Any],
        config: Search | Sequence[Search] | None = None,
        *,
        decoder_prefixes: Sequence[str | Sequence[int] | None] | None = None,
        truncate: bool = False,
        seed: int | None = None,
        key: Any = None,
        slots: int | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> list[list[Result]]:
        """The results of each input, in input order: beams best first, and samples in the order drawn.

        Args:
            inputs: Texts, lists of token ids, or conversations (lists of `{"role": ..., "content": ...}`).
            config: A `BeamSearch`, `Sampling` or `Greedy`, or one for each input. Unset fields come from the defaults.
            decoder_prefixes: For each input, what its output must continue. Results do not repeat it.
            truncate: Cuts an input that exceeds the model's positions: a source loses its end, a prompt its start.
            seed: Each input's samples follow from it and the input's index. With no seed or key, calls differ.
            key: In place of `seed`, a JAX key, or one for each input.
            slots: How many inputs decode at once. The default suits the device and its memory.
            progress: Shows a bar; by default, only on a terminal.
            **options: Search fields by transformers' names. They win over `config` and the defaults.
        """
        items = as_batch(inputs)
        plan, requests = self._planner().searches(items, config, options, decoder_prefixes, truncate, seed, key)
        return self._decode(plan, requests, slots, progress)

    def warm_up(
        self, inputs: str | Iterable[Any], config: Search | None = None, *, slots: int | None = None, **options: Any
    ) -> None:
        """Compiles what `generate` needs for inputs of this number and these lengths, taking one step for each."""
        items, truncate = as_batch(inputs), options.pop("truncate", False)
        prefixes, seed, key = (options.pop(name, None) for name in ("decoder_prefixes", "seed", "key"))
        plan, requests = self._planner().searches(items, config, options, prefixes, truncate, seed, key)
        brief = [one.settings.replace(max_new_tokens=np.ones(1, np.int32)) for one in requests]
        self._decode(
            plan, [dataclasses.replace(a, settings=b) for a, b in zip(requests, brief, strict=True)], slots, False
        )

    def generate_each(
        self,
        inputs: Iterable[Any],
        config: Search | None = None,
        *,
        decoder_prefix: str | Sequence[int] | None = None,
        truncate: bool = False,
        seed: int | None = None,
        slots: int | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> Iterator[list[Result]]:
        """`generate` as an iterator, for inputs too many to hold. It reads at most 256 of them ahead."""
        if isinstance(inputs, str):
            inputs = [inputs]

        def answers(first: int, items: list[Any]) -> list[list[Result]]:
            prefixes = [decoder_prefix] * len(items)
            plan, requests = self._planner().searches(items, config, options, prefixes, truncate, seed, None, first)
            return self._decode(plan, requests, slots, progress, first)

        for first, items in windows(inputs):
            try:
                yield from answers(first, items)
            except BadInput as error:
                yield from answers(first, items[: error.args[0]])
                raise

    @outside_mesh
    def stream(
        self,
        item: Any,
        config: Search | None = None,
        *,
        decoder_prefix: str | Sequence[int] | None = None,
        truncate: bool = False,
        seed: int | None = None,
        key: Any = None,
        **options: Any,
    ) -> TextStream:
        """An iterator over pieces of one input's text. Beams give what all their hypotheses agree on.

        The arguments are those of `generate`.
        """
        if self.tokenizer is None:
            raise ValueError("stream gives text, but there is no tokenizer")
        plan, request = self._planner().search(item, config, decoder_prefix, truncate, seed, key, **options)
        if plan.num_results > 1 and not plan.is_beam_search:
            raise ValueError(f"stream follows one sample, got num_return_sequences={plan.num_results}")
        return TextStream(replicas(self.model, self.mesh)[0], self.tokenizer, plan, request)

    @outside_mesh
    def score(
        self, inputs: str | Iterable[Any], continuations: str | Iterable[Any], *, progress: bool | None = None
    ) -> list[list[Result]]:
        """The teacher-forced log-probs of each input's continuations, in the order given.

        Args:
            inputs: As for `generate`.
            continuations: For each input, a text, a list of token ids, or a list of several. For an encoder-decoder,
                a text gets the tokenizer's special tokens, EOS among them.
        """
        requests, wanted = self._planner().scores(as_batch(inputs), as_batch(continuations))
        results, eos = [[] for _ in requests], np.ravel(self.defaults.get("eos_token_id")).tolist()
        scored = scoring.log_probs(replicas(self.model, self.mesh), requests, wanted)
        for index, found in with_progress(scored, len(requests), progress):
            for tokens, log_probs in zip(wanted[index], found, strict=True):
                total = math.fsum(log_probs)
                result = Result(
                    text=text_of(tokens, self.tokenizer),
                    tokens=tokens,
                    score=total,
                    token_log_probs=log_probs,
                    finish_reason="nan" if math.isnan(total) else "eos" if tokens and tokens[-1] in eos else "length",
                )
                results[index].append(result)
        return results

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the weights, config, defaults and tokenizer. transformers opens a model of a known family."""
        whole = checkpoint.Checkpoint(
            model=self.model,
            tokenizer=self.tokenizer,
            defaults=self.defaults,
            tokenizer_config=self.tokenizer_config,
            source_fields=self._source_fields,
            unused_defaults=self._unused_defaults,
        )
        checkpoint.write(whole, folder)

    def _planner(self) -> Planner:
        return Planner(self.model.config, self.tokenizer, self.defaults, self.tokenizer_config)

    @outside_mesh
    def _traced(
        self, item: Any, config: Search | None, widest: int, **options: Any
    ) -> tuple[Request, Any, list[Result]]:
        """For `inspect`: every beam's moves, and all that finished."""
        plan, request = self._planner().search(item, config, **options)
        if plan.num_beams > widest:
            raise ValueError(f"a picture holds {widest} beams or samples, got {plan.num_beams}")
        plan = dataclasses.replace(plan, keeps_trace=True)
        [(_, found)] = scheduler.decode(replicas(self.model, self.mesh), plan, [request], None)
        return request, found.trace, results_of(found, request, self.tokenizer)

    @outside_mesh
    def _decode(
        self, plan: Plan, requests: Sequence[Request], slots: int | None, progress: bool | None, first: int = 0
    ) -> list[list[Result]]:
        finished = scheduler.decode(replicas(self.model, self.mesh), plan, requests, slots)
        results: list[list[Result]] = [[] for _ in requests]
        for index, found in with_progress(finished, len(requests), progress, first):
            results[index] = results_of(found, requests[index], self.tokenizer)
        return results


def load(
    source: str | os.PathLike[str],
    *,
    dtype: DTypeLike = "float32",
    revision: str | None = None,
    mesh: Mesh | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Generator:
    """Opens a checkpoint from a folder, or by its id on the Hugging Face hub.

    Args:
        dtype: Of the weights in memory: "float32", "bfloat16", "float16" or "int8", whatever they are stored as.
        revision: A branch, tag or commit on the hub.
        mesh: As for `Generator`. Each weight goes straight to its devices.
        overrides: Changes to the model's config by dotted path, as for `Config.override`.
    """
    check_mesh(mesh)
    found = checkpoint.read(source, revision, dtype, mesh, overrides)
    generator = Generator(
        found.model, found.tokenizer, defaults=found.defaults, tokenizer_config=found.tokenizer_config, mesh=mesh
    )
    generator._source_fields = found.source_fields
    generator._unused_defaults = found.unused_defaults
    return generator
