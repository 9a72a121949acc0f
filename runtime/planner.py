"""From a call's inputs, configs and options to a plan and checked requests."""

import copy
import dataclasses
import numbers
import secrets
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import tokenizers

from ..configs.models import EncoderDecoderConfig, ModelConfig
from ..configs.options import START_TOKENS, resolve
from ..configs.sampling import Sampling
from ..configs.search import Greedy, Search
from ..decoding.plan import Plan, most_steps, split
from ..decoding.settings import Settings
from .engine.shapes import Request, bucket
from .text.inputs import InputReader, as_batch


class BadInput(ValueError):
    """Its arguments are the input's index in its call, and the message."""

    def __str__(self) -> str:
        return self.args[1]


def whole_tokenizer(tokenizer: Any) -> tokenizers.Tokenizer | None:
    """Without the truncation and padding that tokenizer.json may carry from training, which would act in silence."""
    if not isinstance(tokenizer, tokenizers.Tokenizer | None):
        raise TypeError("tokenizer must be a tokenizers.Tokenizer; one from transformers has it as .backend_tokenizer")
    if tokenizer is not None and (tokenizer.truncation or tokenizer.padding):
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.no_truncation()
        tokenizer.no_padding()
    return tokenizer


def _keyed(plan: Plan, settings: Settings, seed: Any, key: Any, first: int) -> Settings:
    if not isinstance(plan.search, Sampling):
        if seed is not None or key is not None:
            raise ValueError("a seed or key needs sampling (do_sample=True)")
        return settings
    if key is not None:
        if seed is not None:
            raise ValueError("give a seed or a key, not both")
        return settings.with_key(key)
    seed = secrets.randbits(64) if seed is None else seed
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**64:
        raise ValueError(f"seed must be an integer from 0 to 2**64 - 1, got {seed!r}")
    # The data of `jax.random.key(seed)`, which would drop the high half without jax_enable_x64.
    return settings.with_key(np.array(divmod(int(seed), 2**32), np.uint32), first)


@dataclasses.dataclass(frozen=True)
class Planner:
    model: ModelConfig
    tokenizer: tokenizers.Tokenizer | None
    defaults: Mapping[str, Any]
    tokenizer_config: Mapping[str, Any]

    def searches(
        self,
        items: list[Any],
        config: Any,
        options: Mapping[str, Any],
        prefixes: Any,
        truncate: bool,
        seed: Any,
        key: Any,
        first: int = 0,
    ) -> tuple[Plan, list[Request]]:
        """The arguments are those of `Generator.generate`, and the index of the first item."""
        configs, reader = self.configs(config, options, len(items)), self._reader(options, truncate)
        prefixes = [None] * len(items) if prefixes is None else prefixes
        if isinstance(prefixes, str) or len(prefixes) != len(items):
            raise ValueError(f"decoder_prefixes must be a list with one entry for each of the {len(items)} inputs")
        if not items:
            return split([Greedy()])[0], []
        plan, settings = split(configs, self.tokenizer)
        leaves, structure = jax.tree.flatten(_keyed(plan, settings, seed, key, first))
        requests, steps = [], 0
        for index, (item, forced, config) in enumerate(zip(items, prefixes, configs, strict=True)):
            try:
                source, prefix = reader.read(first + index, item, forced, config)
            except ValueError as error:
                raise BadInput(index, str(error)) from None
            if (wanted := most_steps(config, len(prefix))) < 1:
                raise BadInput(
                    index,
                    f"input {first + index} starts with {len(prefix)} tokens, which fill "
                    f"max_length={config.max_length}; pass max_new_tokens",
                )
            steps = max(steps, min(wanted, self.model.decoder.max_positions or wanted))
            row = structure.unflatten(leaf[index : index + 1] for leaf in leaves)
            requests.append(Request(index=index, source=source, prefix=prefix, settings=row))
        return dataclasses.replace(plan, steps=bucket(steps, 8, fine_from=128), falls_back=True), requests

    def search(
        self,
        item: Any,
        config: Search | None,
        decoder_prefix: Any = None,
        truncate: bool = False,
        seed: Any = None,
        key: Any = None,
        **options: Any,
    ) -> tuple[Plan, Request]:
        """The same for a single input."""
        if len(items := as_batch(item)) != 1:
            raise ValueError(f"this takes one input, got {len(items)}")
        plan, [request] = self.searches(items, config, options, [decoder_prefix], truncate, seed, key)
        return plan, request

    def scores(self, items: list[Any], continuations: list[Any]) -> tuple[list[Request], list[list[list[int]]]]:
        """The requests, and the tokens of each one's continuations."""
        if len(continuations) != len(items):
            raise ValueError(
                f"continuations has {len(continuations)} entries for {len(items)} inputs; "
                "give one for each, which may be a list of several"
            )
        reader, unlimited = self._reader({}, truncate=None), Greedy(max_new_tokens=2**30)
        settings, requests, wanted = split([unlimited])[1], [], []
        for index, (item, given) in enumerate(zip(items, continuations, strict=True)):
            source, prefix = reader.read(index, item, None, unlimited)
            requests.append(Request(index=index, source=source, prefix=prefix, settings=settings))
            wanted.append(reader.continuations(index, item, prefix, given))
        return requests, wanted

    def configs(self, config: Any, options: Mapping[str, Any], count: int) -> list[Search]:
        given = list(config) if isinstance(config, list | tuple) else [config]
        if not all(isinstance(one, Search | None) for one in given):
            raise TypeError(f"config must be a BeamSearch, a Sampling, a Greedy or a list of them, got {config!r:.80}")
        if isinstance(config, list | tuple) and len(given) != count:
            raise ValueError(f"there are {len(given)} configs for {count} inputs")
        resolved = {one: resolve(self.defaults, one, options) for one in set(given)}
        for one in resolved.values():
            one.check_ids(self.model.decoder.vocab_size)
        return [resolved[one] for one in given] * (1 if len(given) == count else count)

    def _reader(self, options: Mapping[str, Any], truncate: bool | None) -> InputReader:
        seq2seq = isinstance(self.model, EncoderDecoderConfig)
        if options.get(unused := "bos_token_id" if seq2seq else "decoder_start_token_id") is not None:
            raise ValueError(f"{unused} has no effect on a model {'with' if seq2seq else 'without'} an encoder")
        return InputReader(
            config=self.model,
            tokenizer=self.tokenizer,
            tokenizer_config=self.tokenizer_config,
            start_tokens={name: options.get(name, self.defaults.get(name)) for name in START_TOKENS},
            truncate=truncate,
        )
