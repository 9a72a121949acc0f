"""The texts that an evaluation compares, from the ids of outputs and of references alike."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from ...configs.search import Search, as_tuple
from ...decoding.prefixes import token_list
from ...decoding.vocabulary import Vocabulary
from ..pipeline import Pipeline
from ..text.joins import text_after


@dataclasses.dataclass(frozen=True, kw_only=True)
class Texts:
    """Writes ids as text, without their EOS.

    Attributes:
        framing: The special tokens that stand around any text, and so are left out even when others are kept.
    """

    vocabulary: Vocabulary | None
    eos: tuple[int, ...]
    framing: frozenset[int]
    skip_special: bool
    clean_up: bool = False

    @classmethod
    def of(cls, pipeline: Pipeline, config: Search, references: Sequence[Sequence[Any]]) -> "Texts":
        """Unless the caller says otherwise, special tokens are kept if a reference's ids hold any, as in infilling."""
        vocabulary = pipeline.tokenizer.vocabulary
        eos = as_tuple(config.eos_token_id)
        if vocabulary is None:
            return cls(vocabulary=None, eos=eos, framing=frozenset(), skip_special=False)
        frame = vocabulary.frame()
        others = (config.pad_token_id, config.forced_bos_token_id, getattr(vocabulary.tokenizer, "pad_token_id", None))
        framing = vocabulary.special_ids & {*frame.opening, *frame.closing, *eos, *others}
        skip_special = pipeline.call.text.skip_special_tokens
        if skip_special is None:
            meaningful = vocabulary.special_ids - framing
            rows = (_ids(index, one) for index, several in enumerate(references) for one in several)
            skip_special = all(meaningful.isdisjoint(row) for row in rows)
        return cls(
            vocabulary=vocabulary,
            eos=eos,
            framing=framing,
            skip_special=skip_special,
            clean_up=config.constraint is None,
        )

    def of_ids(self, prefix: list[int], tokens: list[int]) -> str:
        """The text of tokens that follow a decoder's prefix."""
        tokens = tokens[:-1] if tokens and tokens[-1] in self.eos else tokens
        if self.vocabulary is None:
            return " ".join(map(str, tokens))
        # A start token may be any special one, and adds no text here.
        before = list(itertools.dropwhile(self.vocabulary.special_ids.__contains__, prefix))
        after = [token for token in tokens if token not in self.framing]
        return text_after(self.vocabulary, before, after, self.skip_special, self.clean_up)

    def reference(self, index: int, prefix: list[int], given: Any) -> str:
        """The text of an example's reference, which is given as a text or as ids."""
        return given if isinstance(given, str) else self.of_ids(prefix, _ids(index, given))


def _ids(index: int, reference: Any) -> list[int]:
    return [] if isinstance(reference, str) else token_list(reference, f"reference {index}")
