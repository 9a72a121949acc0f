"""The one way from a call's arguments to checked requests, and from their answers to text."""

import dataclasses
import numbers
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ..configs.options import START_TOKENS, resolve
from ..configs.search import Greedy, Search
from ..decoding.model import ModelSpec
from ..decoding.plan import Plan
from ..decoding.planning import fewest_steps, make_plan, most_steps, needs_text
from ..decoding.settings import UNLIMITED, Settings
from .engine.devices import outside_mesh, replicas
from .engine.engine import Engine
from .engine.lane import Answer
from .engine.prompts import KeptPrompts
from .engine.requests import Request
from .engine.scoring import Task
from .errors import BadInput, about_input
from .models.stacks import as_model
from .progress import with_progress
from .text.batches import Input
from .text.inputs import Continuation, InputReader, checked_biases
from .text.joins import text_after
from .text.tokenizer import CallTokenizer, TextOptions

_BIASES = "the cross_attention_logit_biases"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    """What holds for all the inputs of a call. `Generator.generate` describes each field."""

    config: Any = None
    truncate: bool | None = False
    seed: Any = None
    key: Any = None
    slots: Any = None
    progress: bool | None = None
    text: TextOptions = dataclasses.field(default_factory=TextOptions)
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, config: Any, **keywords: Any) -> "Call":
        """Sorts a call's keywords. Those that have no field here are search options."""
        text = {field.name: keywords.pop(field.name, None) for field in dataclasses.fields(TextOptions)}
        own = {
            name: keywords.pop(name) for name in ("truncate", "seed", "key", "slots", "progress") if name in keywords
        }
        return cls(config=config, **own, text=TextOptions(**text), options=keywords)


@dataclasses.dataclass(frozen=True)
class Job:
    """A call's plan and its requests. `first` is the index of the first of those."""

    plan: Plan
    requests: list[Request]
    first: int = 0


def _keyed(plan: Plan, settings: Settings, call: Call, first: int) -> Settings:
    """The settings with each input's source of randomness, if the strategy needs one."""
    if not plan.strategy.needs_key:
        if call.seed is not None or call.key is not None:
            raise ValueError("a seed or key needs sampling (do_sample=True)")
        return settings
    return settings.with_key(key_of(call), first)


def key_of(call: Call) -> Any:
    """A call's key, or that of its seed. With neither, it is random."""
    if call.key is not None:
        if call.seed is not None:
            raise ValueError("give a seed or a key, not both")
        return call.key
    seed = secrets.randbits(64) if call.seed is None else call.seed
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**64:
        raise ValueError(f"seed must be an integer from 0 to 2**64 - 1, got {seed!r}")
    # The data of `jax.random.key(seed)`, which would drop the high half without jax_enable_x64.
    return np.array(divmod(int(seed), 2**32), np.uint32)


def _check_sources_agree(requests: Sequence[Request]) -> None:
    """Requests share arrays, so their sources must all be ids, or all be features of one size."""
    kinds = [None if request.source is None else request.source.shape[1:] for request in requests]
    for request, kind in zip(requests, kinds, strict=True):
        if kind != kinds[0]:
            raise BadInput(request.index, "has another kind or size of source than the inputs before it")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pipeline:
    """What `Generator` and `Evaluator` both do with a call, whatever the model is.

    Attributes:
        reserves_steps: Searches with a modest limit start with room for it, so their outputs decide no shape.
    """

    tokenizer: CallTokenizer
    defaults: Mapping[str, Any]
    mesh: Mesh | None
    call: Call
    kept: KeptPrompts = dataclasses.field(default_factory=KeptPrompts)
    reserves_steps: bool = False

    def configs(self, spec: ModelSpec, count: int) -> list[Search]:
        """Each input's config, with the options and the defaults filled in."""
        config = self.call.config
        several = isinstance(config, list | tuple)
        given = list(config) if several else [config]
        if not all(isinstance(one, Search | None) for one in given):
            raise TypeError(f"config must be a search config such as BeamSearch, or a list of them, got {config!r:.80}")
        if several and len(given) != count:
            raise ValueError(f"there are {len(given)} configs for {count} inputs")
        if spec.source and spec.source.is_audio and {**self.defaults, **self.call.options}.get("forced_decoder_ids"):
            raise ValueError(
                "this model turns speech into text, so use transcribe; to search over log-mel frames yourself, "
                "pass forced_decoder_ids=None and the language and task tokens as the decoder's prefix"
            )
        # By identity, since equal configs may differ in which of their fields were set.
        distinct = {id(one): one for one in given}
        resolved = {at: resolve(self.defaults, one, self.call.options, spec.vocab_size) for at, one in distinct.items()}
        for one in resolved.values():
            one.check_ids(spec.vocab_size)
        return [resolved[id(one)] for one in given] * (1 if several else count)

    def prepare(self, spec: ModelSpec, inputs: Sequence[Input | None], first: int = 0) -> Job:
        """Checks and tokenises the inputs, whose indices start at `first`. An input of None is passed over."""
        configs = self.configs(spec, len(inputs))
        reader = self._reader(spec)
        if not inputs:
            return Job(make_plan([Greedy()])[0], [], first)
        vocabulary = self.tokenizer.vocabulary if any(map(needs_text, set(configs))) else None
        plan, settings = make_plan(configs, vocabulary, spec.normalize)
        leaves, structure = jax.tree.flatten(_keyed(plan, settings, self.call, first))
        requests = []
        for row, (given, config) in enumerate(zip(inputs, configs, strict=True)):
            if given is None:
                continue
            index = first + row
            source, prompt = reader.read(index, given, config)
            steps = most_steps(config, len(prompt.ids))
            if steps < 1:
                problem = f"starts with {len(prompt.ids)} tokens, which fill max_length={config.max_length}"
                raise BadInput(index, f"{problem}; pass max_new_tokens")
            fed = min(len(prompt.ids) - 1 + steps, spec.max_positions or UNLIMITED)
            with about_input(index, _BIASES):
                biases = checked_biases(given.cross_attention_logit_biases, spec, source, fed)
            most = min(steps, spec.max_positions or UNLIMITED)
            own = structure.unflatten(leaf[row : row + 1] for leaf in leaves)
            request = Request(
                index=index,
                source=source,
                source_positions=0 if spec.source is None or source is None else spec.source.positions_of(len(source)),
                prefix=prompt.ids,
                biases=biases,
                settings=own,
                steps=most,
                fewest_steps=fewest_steps(config, most),
                reserves_steps=self.reserves_steps,
                constrained=config.constraint is not None,
            )
            requests.append(request)
        _check_sources_agree(requests)
        return Job(plan.replace(always_answers=True), requests, first)

    def prepare_scoring(
        self, spec: ModelSpec, inputs: Sequence[Input], continuations: Sequence[Any]
    ) -> tuple[list[Task], list[list[Continuation]]]:
        """The tasks, and each input's continuations. One that changes its prompt's end has a task of its own."""
        if len(continuations) != len(inputs):
            raise ValueError(
                f"continuations has {len(continuations)} entries for {len(inputs)} inputs; "
                "give one for each, which may be a list of several"
            )
        reader = self._reader(spec)
        unlimited = Greedy(max_new_tokens=UNLIMITED)
        _, settings = make_plan([unlimited])
        tasks = []
        wanted = []
        for index, (given, items) in enumerate(zip(inputs, continuations, strict=True)):
            source, prompt = reader.read(index, given, unlimited)
            wanted.append(reader.continuations(index, given, prompt, items))
            by_prefix: dict[tuple[int, ...], list[int]] = {}
            for rank, continuation in enumerate(wanted[index]):
                by_prefix.setdefault(tuple(continuation.prefix), []).append(rank)
            for prefix, ranks in by_prefix.items():
                rows = [wanted[index][rank].tokens for rank in ranks]
                with about_input(index, _BIASES):
                    fed = max(len(prefix) - 1 + max(map(len, rows)), 1)
                    biases = checked_biases(given.cross_attention_logit_biases, spec, source, fed)
                request = Request(index=index, source=source, prefix=list(prefix), biases=biases, settings=settings)
                tasks.append(Task(request, rows, ranks))
        _check_sources_agree([task.request for task in tasks])
        return tasks, wanted

    @outside_mesh
    def engine(self, model: Any, plan: Plan) -> Engine:
        """An engine for this call, with nothing submitted yet."""
        return Engine(replicas(as_model(model), self.mesh), plan, self.call.slots, self.kept)

    def run(self, model: Any, job: Job) -> Iterable[Answer]:
        """The answers to a job's requests, as they finish."""

        def answers() -> Iterator[Answer]:
            with self.engine(model, job.plan) as engine:
                engine.submit(job.requests)
                while engine.unanswered:
                    yield from engine.advance()

        return with_progress(answers(), len(job.requests), self.call.progress, job.first)

    def text(self, request: Request, tokens: Sequence[int]) -> str | None:
        """What the tokens add to the text of a request's prefix. None if there is no tokenizer."""
        vocabulary = self.tokenizer.vocabulary
        if vocabulary is None:
            return None
        skip_special = self.call.text.skip_special_tokens is not False
        # Cleaning up spaces could break what a constraint has made hold.
        return text_after(vocabulary, request.prefix, tokens, skip_special, clean_up=not request.constrained)

    def _reader(self, spec: ModelSpec) -> InputReader:
        options = self.call.options
        if spec.source is None and options.get("decoder_start_token_id") is not None:
            raise ValueError("decoder_start_token_id has no effect on a model without an encoder")
        if spec.source and spec.source.start_token_id is not None and options.get("bos_token_id") is not None:
            raise ValueError("bos_token_id has no effect on a model with an encoder")
        return InputReader(
            spec=spec,
            tokenizer=self.tokenizer,
            text_options=self.call.text,
            start_tokens={name: options.get(name, self.defaults.get(name)) for name in START_TOKENS},
            truncate=self.call.truncate,
        )
