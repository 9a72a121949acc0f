"""From a caller's text, ids or messages to checked token ids."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import tokenizers

from ..configs.models import EncoderDecoderConfig, ModelConfig, StackConfig
from ..decoding.prefixes import token_list
from . import chat


def as_batch(inputs: Any) -> list[Any]:
    """A lone text, id list or conversation becomes a batch of one."""
    if isinstance(inputs, str):
        return [inputs]
    if isinstance(inputs, Mapping | bytes):
        raise ValueError(f"inputs must be a list of texts, id lists or conversations, got {type(inputs).__name__}")
    inputs = inputs.tolist() if hasattr(inputs, "tolist") else list(inputs)
    return [inputs] if inputs and all(isinstance(item, numbers.Number | Mapping) for item in inputs) else inputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputReader:
    """`start_tokens` holds the `bos_token_id` and `decoder_start_token_id` in force."""

    config: ModelConfig
    tokenizer: tokenizers.Tokenizer | None
    tokenizer_config: Mapping[str, Any]
    start_tokens: Mapping[str, int | None]
    truncate: bool

    def read(self, index: int, item: Any, forced: Any, forced_bos: int | None) -> tuple[list[int] | None, list[int]]:
        """The encoder's source, if there is an encoder, and the decoder's prefix, which ends with `forced`."""
        config, name = self.config, f"input {index}"
        decoder = config.decoder if isinstance(config, EncoderDecoderConfig) else config
        tail = [] if forced is None else self._ids(forced, f"the decoder prefix of {name}", decoder, special=False)
        if not isinstance(config, EncoderDecoderConfig):
            prompt = self._ids(item, name, decoder) + tail or self._start("bos_token_id", None, decoder)
            if not prompt:
                raise ValueError(f"{name} is empty, and the model has no start token; give it a token or bos_token_id")
            # A prompt keeps its end, which is what the model continues.
            return None, prompt[-self._fit(len(prompt), name, decoder, self.truncate) :]
        source = self._ids(item, name, config.encoder)
        if (size := self._fit(len(source), name, config.encoder, self.truncate)) < len(source):
            closing = self._closing_tokens(item)
            source = source[: size - len(closing)] + closing
        start = self._start("decoder_start_token_id", config.decoder_start_token_id, decoder)
        if isinstance(forced, str) and tail and forced_bos is not None:
            tail = [forced_bos, *tail]
        prefix = tail if tail[:1] == start and not isinstance(forced, str) else start + tail
        self._fit(len(prefix), f"the decoder prefix of {name}", decoder, None)
        return source, prefix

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
            try:
                item.encode()
            except UnicodeEncodeError as error:
                raise ValueError(f"{name} is not valid Unicode at character {error.start}") from error
            item = self.tokenizer.encode(item, add_special_tokens=special).ids
        return token_list(item, name, stack.vocab_size)

    def _closing_tokens(self, item: Any) -> list[int]:
        """What the tokenizer puts after any text, and so after a cut one."""
        if not isinstance(item, str) or self.tokenizer is None:
            return []
        encoding = self.tokenizer.encode(item)
        last = max((index for index, added in enumerate(encoding.special_tokens_mask) if not added), default=-1)
        return encoding.ids[last + 1 :]

    @staticmethod
    def _fit(length: int, name: str, stack: StackConfig, truncate: bool | None) -> int:
        """How many tokens to keep. With `truncate` None, cutting is not on offer."""
        limit = stack.max_positions or length
        if length > limit and not truncate:
            way_out = "shorten it" if truncate is None else "shorten it or pass truncate=True"
            raise ValueError(f"{name} has {length} tokens, but the model has {limit} positions; {way_out}")
        return min(length, limit)
