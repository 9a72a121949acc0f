"""Text in, text out."""

import copy
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import tokenizers
import tqdm
from jax.typing import DTypeLike

from ..configs import options as search_options
from ..configs.search import Search
from ..decoding.hypotheses import Hypotheses
from ..decoding.plan import Plan, most_steps, split
from ..layers.decoder import Decoder
from ..layers.models import EncoderDecoder, Model, decoder_of
from ..pretrained import checkpoint
from . import scheduler
from .inputs import InputReader, as_batch
from .results import Result
from .shapes import Request, bucket


class Generator:
    """Generates with a model, which may be replaced or trained between calls without a new compile.

    Args:
        model: A `Decoder` or an `EncoderDecoder`.
        tokenizer: Without one, inputs are token ids and results have no text.
        defaults: Search options, as in generation_config.json; most models want at least `eos_token_id`.
        tokenizer_config: As in tokenizer_config.json; chat needs its `chat_template`.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: tokenizers.Tokenizer | None = None,
        *,
        defaults: Mapping[str, Any] | None = None,
        tokenizer_config: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(model, Decoder | EncoderDecoder):
            raise TypeError(f"model must be a Decoder or an EncoderDecoder, got {type(model).__name__}")
        if not isinstance(tokenizer, tokenizers.Tokenizer | None):
            raise TypeError(
                "tokenizer must be a tokenizers.Tokenizer; one from transformers has it as .backend_tokenizer"
            )
        if tokenizer is not None and (tokenizer.truncation or tokenizer.padding):
            # tokenizer.json may carry these from training, and they would cut or pad inputs in silence.
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.no_truncation()
            tokenizer.no_padding()
        self.model, self.tokenizer = model, tokenizer
        self.defaults, self.tokenizer_config = dict(defaults or {}), dict(tokenizer_config or {})
        self._source_fields: dict[str, Any] = {}

    def generate(
        self,
        inputs: str | Iterable[Any],
        config: Search | Sequence[Search] | None = None,
        *,
        decoder_prefixes: Sequence[str | Sequence[int] | None] | None = None,
        truncate: bool = False,
        slots: int | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> list[list[Result]]:
        """The results of each input, in input order and best first.

        Args:
            inputs: Texts, lists of token ids, or conversations (lists of `{"role": ..., "content": ...}`).
            config: A `BeamSearch` or `Greedy`, or one for each input. Its unset fields come from the defaults.
            decoder_prefixes: For each input, what its output must continue. Results do not repeat it.
            truncate: Cuts an input that exceeds the model's positions: a source loses its end, a prompt its start.
            slots: How many inputs decode at once. The default suits the device and its memory.
            progress: Shows a bar; by default, only on a terminal.
            **options: Search fields by transformers' names. They win over `config` and the defaults.
        """
        if slots is not None and (not isinstance(slots, int) or slots < 1):
            raise ValueError(f"slots must be an integer of at least 1, got {slots!r}")
        items = as_batch(inputs)
        configs = self._configs(config, options, len(items))
        if not items:
            return []
        plan, requests = self._requests(items, configs, decoder_prefixes, truncate, options)
        results: list[list[Result]] = [[] for _ in items]
        finished = scheduler.decode(self.model, plan, requests, slots)
        hidden = None if progress is None else not progress
        for index, found in tqdm.tqdm(finished, total=len(items), unit="input", leave=False, disable=hidden):
            results[index] = self._results(found)
        return results

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the weights, config, defaults and tokenizer. transformers opens a model of a known family."""
        whole = checkpoint.Checkpoint(
            model=self.model,
            tokenizer=self.tokenizer,
            defaults=self.defaults,
            tokenizer_config=self.tokenizer_config,
            source_fields=self._source_fields,
        )
        checkpoint.write(whole, folder)

    def _configs(self, config: Any, options: Mapping[str, Any], count: int) -> list[Search]:
        given = list(config) if isinstance(config, list | tuple) else [config]
        if not all(isinstance(one, Search | None) for one in given):
            raise TypeError(f"config must be a BeamSearch, a Greedy or a list of them, got {config!r:.80}")
        if isinstance(config, list | tuple) and len(given) != count:
            raise ValueError(f"there are {len(given)} configs for {count} inputs")
        resolved = {one: search_options.resolve(self.defaults, one, options) for one in set(given)}
        for one in resolved.values():
            one.check_ids(decoder_of(self.model).config.vocab_size)
        return [resolved[one] for one in given] * (1 if len(given) == count else count)

    def _requests(
        self, items: list[Any], configs: list[Search], prefixes: Any, truncate: bool, options: Mapping[str, Any]
    ) -> tuple[Plan, list[Request]]:
        prefixes = [None] * len(items) if prefixes is None else prefixes
        if isinstance(prefixes, str) or len(prefixes) != len(items):
            raise ValueError(f"decoder_prefixes must be a list with one entry for each of the {len(items)} inputs")
        unused = "bos_token_id" if isinstance(self.model, EncoderDecoder) else "decoder_start_token_id"
        if options.get(unused) is not None:
            raise ValueError(f"{unused} has no effect on a model of type {type(self.model).__name__}")
        reader = InputReader(
            config=self.model.config,
            tokenizer=self.tokenizer,
            tokenizer_config=self.tokenizer_config,
            start_tokens={name: options.get(name, self.defaults.get(name)) for name in search_options.START_TOKENS},
            truncate=truncate,
        )
        plan, settings = split(configs)
        requests, steps = [], 0
        for index, (item, forced, config) in enumerate(zip(items, prefixes, configs, strict=True)):
            source, prefix = reader.read(index, item, forced, config)
            if (wanted := most_steps(config, len(prefix))) < 1:
                raise ValueError(
                    f"input {index} starts with {len(prefix)} tokens, which fill max_length={config.max_length}; "
                    "pass max_new_tokens"
                )
            steps = max(steps, min(wanted, decoder_of(self.model).config.max_positions or wanted))
            row = jax.tree.map(lambda array, index=index: array[index : index + 1], settings)
            requests.append(Request(index=index, source=source, prefix=prefix, settings=row))
        return dataclasses.replace(plan, steps=bucket(steps, 8, fine_from=128)), requests

    def _results(self, found: Hypotheses) -> list[Result]:
        results = []
        for rank, length in enumerate(found.lengths):
            tokens = found.tokens[rank, :length].tolist()
            result = Result(
                text=None if self.tokenizer is None else self.tokenizer.decode(tokens, skip_special_tokens=True),
                tokens=tokens,
                score=float(found.scores[rank]),
                token_log_probs=found.token_log_probs[rank, :length].tolist(),
                finish_reason=found.finish_reason[rank],
            )
            results.append(result)
        return results


def load(source: str | os.PathLike[str], *, dtype: DTypeLike = "float32", revision: str | None = None) -> Generator:
    """Opens a checkpoint from a folder, or by its id on the Hugging Face hub.

    Args:
        dtype: Of the weights in memory: "float32", "bfloat16" or "float16", whatever they are stored as.
        revision: A branch, tag or commit on the hub.
    """
    found = checkpoint.read(source, revision, dtype)
    generator = Generator(
        found.model, found.tokenizer, defaults=found.defaults, tokenizer_config=found.tokenizer_config
    )
    generator._source_fields = found.source_fields
    return generator
