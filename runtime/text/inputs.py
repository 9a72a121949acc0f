"""From a caller's text, ids or messages to checked token ids."""

import dataclasses
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import tokenizers

from ...configs.masks import PrefixLM
from ...configs.models import EncoderDecoderConfig, ModelConfig, StackConfig
from ...configs.search import Search
from ...decoding.plan import most_steps
from ...decoding.prefixes import token_list
from ..cli.text_files import LONGEST_TEXT
from . import chat

WINDOW, _WINDOW_CHARACTERS = 256, 2**16


def as_batch(inputs: Any) -> list[Any]:
    """A lone text, id list or conversation becomes a batch of one."""
    if isinstance(inputs, str):
        return [inputs]
    if isinstance(inputs, Mapping | bytes):
        raise ValueError(f"inputs must be a list of texts, id lists or conversations, got {type(inputs).__name__}")
    inputs = inputs.tolist() if hasattr(inputs, "tolist") else list(inputs)
    return [inputs] if inputs and all(isinstance(item, numbers.Number | Mapping) for item in inputs) else inputs


def windows(inputs: Iterable[Any]) -> Iterator[tuple[int, list[Any]]]:
    """Runs of inputs, each with the index of its first. Long inputs come in shorter runs, so results keep coming."""
    first, items, size = 0, [], 0
    try:
        for item in inputs:
            items.append(item)
            size += len(item) if isinstance(item, Sized) else 0
            if len(items) == WINDOW or size > _WINDOW_CHARACTERS:
                yield first, items
                first, items, size = first + len(items), [], 0
    except ValueError:
        # What was read before a bad line is still answered.
        yield first, items
        raise
    yield first, items


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputReader:
    """`start_tokens` holds the `bos_token_id` and `decoder_start_token_id` in force."""

    config: ModelConfig
    tokenizer: tokenizers.Tokenizer | None
    tokenizer_config: Mapping[str, Any]
    start_tokens: Mapping[str, int | None]
    truncate: bool | None

    def read(self, index: int, item: Any, forced: Any, search: Search) -> tuple[list[int] | None, list[int]]:
        """The encoder's source, if there is an encoder, and the decoder's prefix, which ends with `forced`."""
        config, decoder, name = self.config, self.config.decoder, f"input {index}"
        tail = [] if forced is None else self._ids(forced, f"the decoder prefix of {name}", decoder, special=False)
        if not isinstance(config, EncoderDecoderConfig):
            return None, self._prompt(item, tail, name, config, search)
        source = self._ids(item, name, config.encoder)
        if limit := self._exceeded(len(source), name, config.encoder, self.truncate):
            _, closing = self._added_tokens(item)
            source = source[: limit - len(closing)] + closing
        start = self._start("decoder_start_token_id", config.decoder_start_token_id, decoder)
        if isinstance(forced, str) and tail and search.forced_bos_token_id is not None:
            tail = [search.forced_bos_token_id, *tail]
        prefix = tail if tail[:1] == start and not isinstance(forced, str) else start + tail
        self._exceeded(len(prefix), f"the decoder prefix of {name}", decoder, None)
        return source, prefix

    def continuations(self, index: int, item: Any, prefix: list[int], given: Any) -> list[list[int]]:
        """The tokens to score after an input: of one text or id list, or of each in a list of them."""
        config, decoder, found = self.config, self.config.decoder, []
        for rank, one in enumerate(as_batch(given) or [[]]):
            name = f"continuation {rank} of input {index}"
            # A target ends with EOS, as it did in training.
            tokens = self._ids(one, name, decoder, special=decoder is not config)
            if decoder is config and isinstance(item, str) and isinstance(one, str):
                # Alone, its first word may be tokenised as the start of a text.
                joined = self._ids(item + one, name, decoder)
                tokens = joined[len(prefix) :] if joined[: len(prefix)] == prefix else tokens
            self._exceeded(len(prefix) + len(tokens) - 1, f"{name}, with what precedes it,", decoder, None)
            found.append(tokens)
        return found

    def _prompt(self, item: Any, tail: list[int], name: str, stack: StackConfig, search: Search) -> list[int]:
        prompt = self._ids(item, name, stack) + tail or self._start("bos_token_id", None, stack)
        if not prompt:
            raise ValueError(f"{name} is empty, and the model has no start token; give it a token or bos_token_id")
        seen_ahead = max([mask.length or 0 for mask in stack.mask_parts() if isinstance(mask, PrefixLM)], default=0)
        if len(prompt) <= seen_ahead:
            raise ValueError(
                f"{name} has {len(prompt)} tokens, but PrefixLM(length={seen_ahead}) needs one after its prefix"
            )
        if not (limit := self._exceeded(len(prompt), name, stack, self.truncate)):
            return prompt
        # The model continues the prompt's end, and needs positions to do it in.
        kept, (opening, _) = max(limit + 1 - most_steps(search), -(-limit // 2)), self._added_tokens(item)
        if prompt[0] == self.start_tokens.get("bos_token_id"):
            opening = opening or prompt[:1]
        return opening + prompt[len(prompt) - kept + len(opening) :]

    def _start(self, option: str, fallback: int | None, stack: StackConfig) -> list[int]:
        token = fallback if self.start_tokens.get(option) is None else self.start_tokens[option]
        return [] if token is None else token_list([token], option, stack.vocab_size)

    def _ids(self, item: Any, name: str, stack: StackConfig, special: bool = True) -> list[int]:
        if isinstance(item, list | tuple) and item and isinstance(item[0], Mapping):
            # The template writes the special tokens itself.
            item, special = chat.render(item, self.tokenizer_config, name), False
        if isinstance(item, str):
            if self.tokenizer is None:
                raise ValueError(f"{name} is text, but there is no tokenizer (no tokenizer.json); pass token ids")
            if len(item) > LONGEST_TEXT:
                raise ValueError(f"{name} has {len(item):,} characters, and the limit is {LONGEST_TEXT:,}; split it")
            try:
                item.encode()
            except UnicodeEncodeError as error:
                raise ValueError(f"{name} is not valid Unicode at character {error.start}") from error
            item = self.tokenizer.encode(item, add_special_tokens=special).ids
        return token_list(item, name, stack.vocab_size)

    def _added_tokens(self, item: Any) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after any text, and so around a cut one."""
        if not isinstance(item, str) or self.tokenizer is None:
            return [], []
        encoding = self.tokenizer.encode(item)
        own = [index for index, added in enumerate(encoding.special_tokens_mask) if not added] or [-1]
        return encoding.ids[: max(own[0], 0)], encoding.ids[own[-1] + 1 :]

    @staticmethod
    def _exceeded(length: int, name: str, stack: StackConfig, truncate: bool | None) -> int | None:
        """The model's positions, if the input must be cut to them. With `truncate` None, that is not on offer."""
        limit = stack.max_positions
        if limit is None or length <= limit:
            return None
        if not truncate:
            way_out = "shorten it" if truncate is None else "shorten it or pass truncate=True"
            raise ValueError(f"{name} has {length} tokens, but the model has {limit} positions; {way_out}")
        return limit
