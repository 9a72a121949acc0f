"""From a caller's texts, ids, messages or features to checked token ids and arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...configs.search import Search
from ...decoding.model import ModelSpec, SourceSpec
from ...decoding.planning import most_steps
from ...decoding.prefixes import token_list
from ...decoding.vocabulary import Frame, Vocabulary
from ..errors import TooLong, about_input
from . import chat
from .batches import Input, as_batch, is_features
from .joins import Prompt, continued, shared_length
from .limits import check_text
from .tokenizer import CallTokenizer, TextOptions


class Reading(NamedTuple):
    """An input as the model takes it: ids or features as its source, if it has one, and the decoder's prefix."""

    source: np.ndarray | None
    prefix: Prompt


class Continuation(NamedTuple):
    """Tokens to score, the ids that they follow, and the text that they stand for if it was given as one."""

    prefix: list[int]
    tokens: list[int]
    text: str | None = None


def _check_length(length: int, limit: int | None, kind: type[ValueError] = ValueError, what: str = "tokens") -> None:
    if limit is not None and length > limit:
        raise kind(f"has {length} {what}, but the model has {limit} positions; shorten it")


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputReader:
    """Reads a call's inputs for one model.

    Attributes:
        start_tokens: The `bos_token_id` and `decoder_start_token_id` in force.
        truncate: Whether to cut an input that is too long. None if the call cannot.
    """

    spec: ModelSpec
    tokenizer: CallTokenizer
    text_options: TextOptions
    start_tokens: Mapping[str, int | None]
    truncate: bool | None

    def read(self, index: int, given: Input, search: Search) -> Reading:
        """The input is the source of a model that has one, unless `cross_attention_data` is; otherwise, the prompt."""
        source = self.spec.source
        if given.cross_attention_data is not None:
            with about_input(index, "the cross_attention_data"):
                if source is not None and source.is_audio:
                    raise ValueError("would be taken for audio; give the encoder's output to Generator(model.decoder)")
                features = self._features(np.asarray(given.cross_attention_data))
            if not self._is_target(given):
                return Reading(features, self._prompt(index, given, search))
            with about_input(index):
                return Reading(features, Prompt(self._decoder_prefix([given.item, given.decoder_prefix], search)))
        if source is None:
            return Reading(None, self._prompt(index, given, search))
        with about_input(index):
            values = self._features(given.item) if is_features(given.item) else self._source_ids(given.item, source)
        with about_input(index, "the decoder prefix"):
            return Reading(values, Prompt(self._decoder_prefix([given.decoder_prefix], search)))

    def continuations(self, index: int, given: Input, prefix: Prompt, wanted: Any) -> list[Continuation]:
        """What to score after an input: one text or id list, or each in a list of them."""
        is_target = self._is_target(given)
        found = []
        for rank, item in enumerate(as_batch(wanted) or [[]]):
            with about_input(index, f"continuation {rank}"):
                one = self._continuation(prefix, item, is_target)
                length = len(one.prefix) + len(one.tokens) - 1
                _check_length(length, self.spec.max_positions, what="tokens with what precedes it")
            found.append(one)
        return found

    def _is_target(self, given: Input) -> bool:
        """Whether the decoder begins with a start token and writes a text of its own, or continues a prompt."""
        source = self.spec.source
        return source is not None and (given.cross_attention_data is None or source.start_token_id is not None)

    def _continuation(self, prefix: Prompt, item: Any, is_target: bool) -> Continuation:
        size = self.spec.vocab_size
        if not isinstance(item, str):
            return Continuation(prefix.ids, token_list(item, "", size))
        if is_target:
            # A target ends with EOS, as it did in training.
            [tokens] = self._vocabulary(item).encode([item], special=True, target=True)
            return Continuation(prefix.ids, token_list(tokens, "", size))
        whole = token_list(continued(self._vocabulary(item), prefix, item), "", size)
        shared = shared_length(prefix.ids, whole)
        # If the very first token changes, only a start token can precede it.
        before = whole[:shared] or self._start("bos_token_id")
        if not before:
            raise ValueError("merges with the whole prompt, and the model has no start token; give it bos_token_id")
        return Continuation(before, whole[shared:], item)

    def _prompt(self, index: int, given: Input, search: Search) -> Prompt:
        with about_input(index):
            prompt = self._tokenised(given.item, self.spec.vocab_size)
        frame_of = prompt
        if given.decoder_prefix is not None:
            with about_input(index, "the decoder prefix"):
                prompt = Prompt(self._followed_by(prompt, given.decoder_prefix))
        with about_input(index):
            if not prompt.ids:
                prompt = Prompt(self._start("bos_token_id"))
            if not prompt.ids:
                raise ValueError("is empty, and the model has no start token; give it a token or bos_token_id")
            if len(prompt.ids) <= (ahead := self.spec.seen_ahead):
                raise ValueError(
                    f"has {len(prompt.ids)} tokens, but PrefixLM(length={ahead}) needs one after its prefix"
                )
            limit = self._cut_to(len(prompt.ids), self.spec.max_positions)
        return prompt if limit is None else Prompt(self._end_of(prompt.ids, self._frame(frame_of), limit, search))

    def _end_of(self, ids: list[int], frame: Frame, limit: int, search: Search) -> list[int]:
        """The end of a prompt, which the model continues, with positions left to do that in."""
        kept = max(limit + 1 - most_steps(search), -(-limit // 2))
        opening = frame.opening
        if not opening and ids[0] == self.start_tokens.get("bos_token_id"):
            opening = ids[:1]
        return opening + ids[len(ids) - kept + len(opening) :]

    def _source_ids(self, item: Any, source: SourceSpec) -> np.ndarray:
        if source.is_audio:
            raise ValueError("is not log-mel frames, and the model reads speech; use transcribe, or decodax.log_mel")
        if source.vocab_size is None:
            raise ValueError(
                "has no source, and the model has no encoder to make one; pass float features [length, "
                f"{source.feature_dim}] as the input, or as cross_attention_data"
            )
        prompt = self._tokenised(item, source.vocab_size)
        ids = prompt.ids
        if (limit := self._cut_to(len(ids), source.max_positions)) is not None:
            closing = self._frame(prompt).closing
            ids = ids[: limit - len(closing)] + closing
        return np.array(ids, np.int32)

    def _features(self, item: Any) -> np.ndarray:
        source = self.spec.source
        if source is None:
            raise ValueError("has no use, since the model has no cross-attention")
        if not is_features(item) or (source.feature_dim is not None and item.shape[1:] != (source.feature_dim,)):
            raise ValueError(
                f"must be floats [length, {source.feature_dim or '...'}], got {item.dtype}{list(item.shape)}"
            )
        too_long = ValueError if self.truncate is None else TooLong
        if not self.truncate:
            _check_length(len(item), source.max_positions, too_long, "rows")
        return np.asarray(item, np.float32)[: source.max_positions]

    def _decoder_prefix(self, parts: list[Any], search: Search) -> list[int]:
        """The start token, any forced first token, and the caller's. One that has the start token is taken as it is."""
        assert self.spec.source is not None
        tail: list[int] = []
        for part in parts:
            tail = tail if part is None else self._followed_by(Prompt(tail), part)
        start = self._start("decoder_start_token_id", self.spec.source.start_token_id) or self._start("bos_token_id")
        if not start and not tail:
            raise ValueError("is missing, and the model has no start token; give it one, or decoder_start_token_id")
        if start and tail[:1] == start:
            start = []
        elif start and tail and search.forced_bos_token_id not in (None, tail[0]):
            start = [*start, search.forced_bos_token_id]
        prefix = token_list(start + tail, "", self.spec.vocab_size)
        _check_length(len(prefix), self.spec.max_positions)
        return prefix

    def _followed_by(self, prompt: Prompt, item: Any) -> list[int]:
        if isinstance(item, str):
            return token_list(continued(self._vocabulary(item), prompt, item), "", self.spec.vocab_size)
        return prompt.ids + token_list(item, "", self.spec.vocab_size)

    def _start(self, option: str, fallback: int | None = None) -> list[int]:
        token = fallback if self.start_tokens.get(option) is None else self.start_tokens[option]
        return [] if token is None else token_list([token], f"starts from {option}, which", self.spec.vocab_size)

    def _vocabulary(self, text: str) -> Vocabulary:
        """The vocabulary that is to read a text, if the text is fit to be read."""
        check_text(text)
        if (vocabulary := self.tokenizer.vocabulary) is None:
            raise ValueError("is text, but there is no tokenizer; pass token ids")
        return vocabulary

    def _tokenised(self, item: Any, vocab_size: int) -> Prompt:
        options = self.text_options
        if chat.is_conversation(item):
            vocabulary = self._vocabulary("")
            prompt = chat.render(vocabulary, item, options.tools, options.chat_template_kwargs)
            if options.add_special_tokens:
                frame = vocabulary.frame()
                prompt = Prompt(frame.opening + prompt.ids + frame.closing, prompt.text, framed=True)
        elif options.tools or options.chat_template_kwargs:
            raise ValueError("is not a conversation, so tools and chat_template_kwargs would have no effect on it")
        elif isinstance(item, str):
            framed = options.add_special_tokens is not False
            prompt = Prompt(self._vocabulary(item).encode([item], framed)[0], item, framed)
        elif options.add_special_tokens:
            raise ValueError("is token ids, which are taken as they are; leave out add_special_tokens")
        else:
            prompt = Prompt(item)
        return prompt._replace(ids=token_list(prompt.ids, "", vocab_size))

    def _frame(self, prompt: Prompt) -> Frame:
        """What the tokenizer has put around a text, and what must stay around it when it is cut."""
        return self._vocabulary("").frame(prompt.text) if prompt.framed and prompt.text else Frame([], [])

    def _cut_to(self, length: int, positions: int | None) -> int | None:
        """The length to which an input must be cut, if any. A model without a limit takes its tokenizer's."""
        if not self.truncate:
            _check_length(length, positions, ValueError if self.truncate is None else TooLong)
            return None
        if positions is None and self.tokenizer.source.exists:
            positions = self._vocabulary("").longest_input
        return positions if positions is not None and length > positions else None


def checked_biases(given: Any, spec: ModelSpec, source: np.ndarray | None, rows: int) -> np.ndarray | None:
    """One input's cross-attention biases, for a decoder that will be fed `rows` tokens. Errors have no subject."""
    if given is None:
        return None
    if source is None or spec.source is None or spec.source.bias_heads is None:
        raise ValueError("have no use, since the model has no cross-attention of ours")
    biases = np.asarray(given)
    if not jnp.issubdtype(biases.dtype, jnp.floating):
        raise ValueError(f"are {biases.dtype}, but are added to the logits; turn a mask into floats with mask_to_bias")
    heads = spec.source.bias_heads
    positions = spec.source.positions_of(len(source))
    if biases.ndim != 3 or len(biases) not in (1, heads) or biases.shape[2] != positions:
        raise ValueError(f"must be [{heads} or 1, target or 1, {positions}], got {list(biases.shape)}")
    if biases.shape[1] != 1 and biases.shape[1] < rows:
        raise ValueError(f"cover {biases.shape[1]} steps, and {rows} are needed; extend them or lower max_new_tokens")
    return biases[:, :rows].astype(np.float32)
