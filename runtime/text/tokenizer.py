"""The tokenizer of a `Generator` or an `Evaluator`, opened when the first text needs it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ...decoding.vocabulary import Vocabulary, check_tokenizer, vocabulary_of
from ...pretrained.tokenizer import TokenizerFiles, configured


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextOptions:
    """A call's options for reading and writing text. `Generator.generate` describes them."""

    tools: Sequence[Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None

    def __post_init__(self) -> None:
        kinds = {
            "tools": (list | tuple, "a list"),
            "chat_template_kwargs": (Mapping, "a dict"),
            "add_special_tokens": (bool, "True or False"),
            "skip_special_tokens": (bool, "True or False"),
        }
        for name, (kind, wanted) in kinds.items():
            value = getattr(self, name)
            if value is not None and not isinstance(value, kind):
                raise ValueError(f"{name} must be {wanted}, got {value!r:.60}")


class LazyTokenizer:
    """A tokenizer of either kind, a checkpoint's files that are yet to be opened, or None."""

    def __init__(self, tokenizer: Any) -> None:
        if not isinstance(tokenizer, TokenizerFiles):
            check_tokenizer(tokenizer)
        self._given = tokenizer
        self._configured: tuple[Any, Any] = (None, None)

    @property
    def exists(self) -> bool:
        return self._given is not None

    def opened(self) -> Any:
        """The tokenizer as it was given or, for a checkpoint's, as transformers reads it."""
        if isinstance(self._given, TokenizerFiles):
            self._given = self._given.open()
        return self._given

    def under(self, config: Mapping[str, Any]) -> "CallTokenizer":
        """The tokenizer of one call, with these fields of tokenizer_config.json over its own."""
        return CallTokenizer(self, dict(config))

    def vocabulary(self, config: Mapping[str, Any]) -> Vocabulary | None:
        """The view of the tokenizer under a config. The user may have changed either since the last call."""
        plain = vocabulary_of(self.opened())
        if plain is None or not config:
            return plain
        version = (plain, repr(config))
        if self._configured[0] != version:
            self._configured = (version, configured(self.opened(), config))
        return vocabulary_of(self._configured[1])


@dataclasses.dataclass(frozen=True)
class CallTokenizer:
    """A tokenizer as it stands when a call first has text."""

    source: LazyTokenizer
    config: Mapping[str, Any]

    @functools.cached_property
    def vocabulary(self) -> Vocabulary | None:
        return self.source.vocabulary(self.config)
