"""Text in, text out."""

import dataclasses
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from ..layers.models.whole import WholeModel
from ..layers.sharding import join_gates, set_gates_apart
from ..layers.weights.narrow import narrowed, narrowing_pays, widen
from ..pretrained import checkpoint
from .engine import scoring
from .engine.devices import check_mesh, outside_mesh, replicas
from .engine.prompts import KeptPrompts
from .engine.requests import Request
from .flow import results_in_order
from .models.stacks import as_model
from .models.step_model import StepModel
from .pipeline import Call, Job, Pipeline
from .progress import with_progress
from .results import Result, results_of
from .speech import job as speech_job
from .speech.transcriber import transcripts
from .speech.transcript import Transcript
from .text.batches import Input, as_batch, each_input, inputs_of
from .text.inputs import Continuation
from .text.streaming import TextStream
from .text.tokenizer import LazyTokenizer, TextOptions

PROMPT_MEMORY = 512 * 10**6


class Generator:
    """Generates with a model, which may be replaced or trained between calls without a new compile.

    Args:
        model: A `Decoder`, an `EncoderDecoder`, a `StepModel` or an `Ensemble`. Its NNX modules run without dropout.
        tokenizer: One of transformers', or a `tokenizers.Tokenizer`. Without one, inputs are token ids and results
            have no text.
        defaults: Search options, as in generation_config.json; most models want at least `eos_token_id`.
        tokenizer_config: Fields of tokenizer_config.json, over the tokenizer's own. A `tokenizers.Tokenizer` has none,
            so chat needs its `chat_template` here.
        mesh: Heads, features and the vocabulary are split over its axis named "model", and rows over the others.
        prompt_memory: The most bytes of prompts' keys and values to keep between calls, for a conversation's next turn.

    >>> Generator(model, defaults={"eos_token_id": 1}).generate([[5, 6]], num_beams=4)[0][0].tokens
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        defaults: Mapping[str, Any] | None = None,
        tokenizer_config: Mapping[str, Any] | None = None,
        mesh: Any = None,
        prompt_memory: int = PROMPT_MEMORY,
    ) -> None:
        as_model(model)
        check_mesh(mesh)
        self.model = model
        self.mesh = mesh
        self._kept = KeptPrompts()
        self._reserves_steps = False
        self._loaded_onto = None
        self.prompt_memory = prompt_memory
        self.defaults = dict(defaults or {})
        self.tokenizer_config = dict(tokenizer_config or {})
        self._tokenizer = LazyTokenizer(tokenizer)
        self._source_fields: dict[str, Any] = {}
        self._unused_defaults: dict[str, Any] = {}

    @classmethod
    def from_checkpoint(cls, found: checkpoint.Checkpoint, mesh: Any = None) -> "Generator":
        """A generator that saves again what it does not use of the checkpoint."""
        generator = cls(
            found.model, found.tokenizer, defaults=found.defaults, tokenizer_config=found.tokenizer_config, mesh=mesh
        )
        outside_mesh(set_gates_apart)(found.model)
        generator._is_only_for_decoding = True
        generator._loaded_onto = mesh
        generator._source_fields = found.source_fields
        generator._unused_defaults = found.unused_defaults
        return generator

    @property
    def model(self) -> Any:
        """The model, to train, save or replace. A checkpoint's float32 matrices are made when this is first read."""
        if self._is_only_for_decoding:
            widen(self._model)
            outside_mesh(join_gates)(self._model)
            self._is_only_for_decoding = False
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        self._model = model
        self._is_only_for_decoding = False

    @property
    def decoding_model(self) -> Any:
        """A view of the model for decoding only, with its matrices in 16 bits where that is exact and faster."""
        if self.mesh is not None and self.mesh is self._loaded_onto:
            return self._model
        if self.mesh is not None or not narrowing_pays():
            return self.model
        # A user's own functions might multiply by a matrix in the type that they find it in.
        return jax.tree.map(
            lambda node: narrowed(node) if isinstance(node, WholeModel) else node,
            self._model,
            is_leaf=lambda node: isinstance(node, WholeModel | StepModel),
        )

    @property
    def prompt_memory(self) -> int:
        """The most bytes of prompts' keys and values that are kept between calls. Lowering it frees them at once."""
        return self._kept.most_bytes

    @prompt_memory.setter
    def prompt_memory(self, size: int) -> None:
        if not isinstance(size, numbers.Real) or not size >= 0:
            raise ValueError(f"prompt_memory must be a number of bytes, at least 0, got {size!r}")
        self._kept.most_bytes = size
        self._kept.trim()

    @property
    def tokenizer(self) -> Any:
        """The one that was given. A checkpoint's is transformers', which is imported when this is first read."""
        return self._tokenizer.opened()

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self._tokenizer = LazyTokenizer(tokenizer)

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer.exists

    def generate(
        self,
        inputs: Any,
        config: Any = None,
        *,
        decoder_prefixes: Any = None,
        cross_attention_data: Any = None,
        cross_attention_logit_biases: Any = None,
        **options: Any,
    ) -> list[list[Result]]:
        """The results of each input, in input order: beams best first, and samples in the order drawn.

        Args:
            inputs: Texts, lists of token ids, conversations (lists of `{"role": ..., "content": ...}`) or, for a model
                with a source, float arrays [length, features].
            config: A search config such as `BeamSearch`, or one for each input. Unset fields come from the defaults.
            decoder_prefixes: For each input, what its output must continue. Results do not repeat it.
            cross_attention_data: For each input, float features [length, dim]. The inputs are then its prompts.
            cross_attention_logit_biases: For each input, None or floats [heads or 1, target or 1, its source's length].
            **options: Search fields by transformers' names, which win over `config` and the defaults, and these:

                - `truncate`: Cuts an input that exceeds the model's positions: a source's end, or a prompt's start.
                - `seed`: Each input's samples follow from it and the input's index. With no seed or key, calls differ.
                - `key`: In place of `seed`, a JAX key, or one for each input.
                - `tools`, `chat_template_kwargs`: For the chat template.
                - `add_special_tokens`: By default, a text gets the tokenizer's, and a conversation its template's only.
                - `skip_special_tokens`: False keeps them in the results' text.
                - `slots`: The most inputs that decode at once. The default suits the device and its memory.
                - `progress`: Shows a bar; by default, only on a terminal.
        """
        pipeline = self.pipeline(config, **options)
        given = inputs_of(inputs, decoder_prefixes, cross_attention_data, cross_attention_logit_biases)
        return self._decode(pipeline, pipeline.prepare(as_model(self._model).spec, given))

    def warm_up(
        self,
        inputs: Any,
        config: Any = None,
        *,
        decoder_prefixes: Any = None,
        cross_attention_data: Any = None,
        cross_attention_logit_biases: Any = None,
        **options: Any,
    ) -> None:
        """Compiles what `generate` needs for inputs of this number and these lengths, taking one step for each.

        From then on, a search of up to 1,024 steps gets room for all of them at its start, since growing would compile.
        """
        self._reserves_steps = True
        pipeline = self.pipeline(config, **options | {"progress": False})
        given = inputs_of(inputs, decoder_prefixes, cross_attention_data, cross_attention_logit_biases)
        job = pipeline.prepare(as_model(self._model).spec, given)
        one_step = np.ones(1, np.int32)
        brief = [
            dataclasses.replace(one, settings=one.settings.replace(max_new_tokens=one_step)) for one in job.requests
        ]
        self._decode(pipeline, Job(job.plan, brief))

    def generate_each(
        self,
        inputs: Iterable[Any],
        config: Any = None,
        *,
        decoder_prefix: Any = None,
        cross_attention_data: Iterable[Any] | None = None,
        cross_attention_logit_biases: Iterable[Any] | None = None,
        first_index: int = 0,
        **options: Any,
    ) -> Iterator[list[Result]]:
        """`generate` as an iterator, for inputs too many to hold. Another thread reads at most 256 of them ahead.

        One `decoder_prefix` serves all the inputs. The data and the biases are iterables that are read beside them.
        Indices, which seed samples and name bad inputs, count from `first_index`, so a run can be continued.
        """
        pipeline = self.pipeline(config, **options)
        items = [inputs] if isinstance(inputs, str) else inputs
        given = each_input(items, decoder_prefix, cross_attention_data, cross_attention_logit_biases)
        if isinstance(config, list | tuple):
            # With a config for each, the inputs are few enough to hold.
            yield from self._decode(pipeline, pipeline.prepare(as_model(self._model).spec, list(given), first_index))
            return
        results = results_in_order(pipeline, self.decoding_model, given, first_index)
        total = len(items) if isinstance(items, Sized) else None
        yield from with_progress(results, total, pipeline.call.progress, first_index)

    @outside_mesh
    def stream(self, item: Any, config: Any = None, **options: Any) -> TextStream:
        """An iterator over pieces of one input's text. Beams give what all their hypotheses agree on.

        It takes `generate`'s options, with one `decoder_prefix`, and this input's own data and biases.
        """
        if not self.has_tokenizer:
            raise ValueError("stream gives text, but there is no tokenizer")
        pipeline, job = self.prepare_one(item, config, **options)
        strategy = job.plan.strategy
        if strategy.num_results > 1 and not strategy.reorders:
            raise ValueError(f"stream follows one sample, got num_return_sequences={strategy.num_results}")
        return TextStream(pipeline, self.decoding_model, job)

    @outside_mesh
    def score(
        self,
        inputs: Any,
        continuations: Any,
        *,
        cross_attention_data: Any = None,
        cross_attention_logit_biases: Any = None,
        progress: bool | None = None,
        **text_options: Any,
    ) -> list[list[Result]]:
        """The teacher-forced log-probs of each input's continuations, in the order given.

        Args:
            inputs: As for `generate`, like the data, the biases and the options for text.
            continuations: For each input, a text, a list of token ids, or a list of several. A text is tokenised with
                its prompt, and scored from the first token that the prompt's own lack. For an encoder-decoder, it gets
                the tokenizer's special tokens, EOS among them.
        """
        model = as_model(self.decoding_model)
        call = Call(truncate=None, text=TextOptions(**text_options))
        pipeline = dataclasses.replace(self.pipeline(None), call=call)
        given = inputs_of(inputs, None, cross_attention_data, cross_attention_logit_biases)
        tasks, wanted = pipeline.prepare_scoring(model.spec, given, as_batch(continuations))
        results: list[list[Any]] = [[None] * len(several) for several in wanted]
        scored = scoring.log_probs(replicas(model, self.mesh), tasks, self._kept)
        for task, found in with_progress(scored, len(tasks), progress):
            index = task.request.index
            for rank, log_probs in zip(task.ranks, found, strict=True):
                results[index][rank] = self._scored(pipeline, task.request, wanted[index][rank], log_probs)
        return results

    def transcribe(self, audio: Any, config: Any = None, *, strict: bool = True, **options: Any) -> list[Transcript]:
        """The transcript of each recording, in input order, by a Whisper model. The default search has 5 beams.

        Args:
            audio: Paths of audio or video files, or arrays of mono samples at 16 kHz: int16, or floats within ±1.
            strict: With False, a recording that cannot be read raises nothing: its transcript has an `error`.
            **options: Those of `generate`, which hold for each window, and these:

                - `language`: A code or an English name. None detects it.
                - `task`: "translate" writes English.
                - `prompt`: Text with names and spellings to follow. Like the two above, it may be a list of one each.
                - `timestamps`: Whether the model times its segments. By default, it does beyond 30 seconds.
                - `condition_on_prev_tokens`, `compression_ratio_threshold`, `logprob_threshold`, `no_speech_threshold`,
                  `retry_temperatures`: See docs/speech.md.
                - `seed`, `key`: Those of the retries too, which are the same on every call by default.

        >>> load("openai/whisper-base").transcribe(["talk.mp3"], language="en", timestamps=True)[0].segments
        """
        return list(self.transcribe_each(audio, config, strict=strict, **options))

    def transcribe_each(
        self, audio: Any, config: Any = None, *, strict: bool = True, **options: Any
    ) -> Iterator[Transcript]:
        """`transcribe` as an iterator, which gives each transcript once those before it are done."""
        job = speech_job.prepare(self.pipeline(config, **options), self._model, speech_job.as_recordings(audio))
        return transcripts(job, self.decoding_model, strict)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the weights, config, defaults and tokenizer. transformers opens a model of a known family."""
        if not isinstance(self.model, WholeModel):
            raise TypeError(f"only a Decoder or an EncoderDecoder can be saved, not a {type(self.model).__name__}")
        whole = checkpoint.Checkpoint(
            model=self.model,
            tokenizer=self.tokenizer,
            defaults=self.defaults,
            tokenizer_config=self.tokenizer_config,
            source_fields=self._source_fields,
            unused_defaults=self._unused_defaults,
        )
        checkpoint.write(whole, folder)

    def pipeline(self, config: Any, /, **options: Any) -> Pipeline:
        """The steps of a call with these arguments, for tools that need more than its results."""
        tokenizer = self._tokenizer.under(self.tokenizer_config)
        return Pipeline(
            tokenizer=tokenizer,
            defaults=self.defaults,
            mesh=self.mesh,
            call=Call.of(config, **options),
            kept=self._kept,
            reserves_steps=self._reserves_steps,
        )

    def prepare_one(self, item: Any, config: Any, /, **options: Any) -> tuple[Pipeline, Job]:
        """The pipeline and the job of a call that takes a single input, as `stream` does."""
        items = as_batch(item)
        if len(items) != 1:
            raise ValueError(f"this takes one input, got {len(items)}")
        given = Input(items[0], *(options.pop(name, None) for name in Input._fields[1:]))
        if taken := options.keys() & {"slots", "progress"}:
            raise ValueError(f"{min(taken)} has no effect on a single input")
        pipeline = self.pipeline(config, **options, progress=False)
        return pipeline, pipeline.prepare(as_model(self._model).spec, [given])

    @outside_mesh
    def _decode(self, pipeline: Pipeline, job: Job) -> list[list[Result]]:
        results: list[list[Result]] = [[] for _ in job.requests]
        for answer in pipeline.run(self.decoding_model, job):
            results[answer.request.index - job.first] = results_of(answer, pipeline.text)
        return results

    def _scored(
        self, pipeline: Pipeline, request: Request, continuation: Continuation, log_probs: list[float]
    ) -> Result:
        tokens = continuation.tokens
        total = math.fsum(log_probs)
        ends = bool(tokens) and tokens[-1] in np.ravel(self.defaults.get("eos_token_id", ())).tolist()
        return Result(
            text=pipeline.text(request, tokens) if continuation.text is None else continuation.text,
            tokens=tokens,
            score=total,
            token_log_probs=log_probs,
            finish_reason="nan" if math.isnan(total) else "eos" if ends else "length",
        )


def load(
    source: str | os.PathLike[str],
    *,
    dtype: DTypeLike = "float32",
    revision: str | None = None,
    mesh: Any = None,
    overrides: Any = None,
) -> Generator:
    """Opens a checkpoint from a folder, or by its id on the Hugging Face hub.

    Args:
        dtype: Of the weights in memory: "float32", "bfloat16", "float16" or "int8", whatever they are stored as.
        revision: A branch, tag or commit on the hub.
        mesh: As for `Generator`. Each weight goes straight to its devices.
        overrides: Changes to the model's config by dotted path, as for `Config.override`.
    """
    check_mesh(mesh)
    narrow = mesh is None and narrowing_pays()
    return Generator.from_checkpoint(checkpoint.read(source, revision, dtype, mesh, overrides, narrow), mesh)
