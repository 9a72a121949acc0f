"""Whisper's special tokens, and the decoder's prefix that they make."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...configs.base import suggestion
from ...decoding.vocabulary import Vocabulary
from ...pretrained.tokenizer import language_codes
from ..text.limits import check_text

TASKS = ("transcribe", "translate")
# The English-only checkpoints have one token fewer, though their tokenizers list the languages too.
_ENGLISH_ONLY_VOCABULARY = 51864
_NAMES = ("endoftext", "startoftranscript", "startofprev", "notimestamps", *TASKS)
# The most tokens that are not earlier text: <|startofprev|>, the start, language, task and <|notimestamps|>.
MOST_MARKERS = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpecialTokens:
    """The ids, by what they mean. Those below `eos` are text, and those above `no_timestamps` are timestamps.

    Attributes:
        previous: Stands before a prompt and earlier text.
        languages: By code. An English-only model has none, and no task in its prefix.
    """

    eos: int
    start: int
    previous: int
    no_timestamps: int
    tasks: Mapping[str, int]
    languages: Mapping[str, int]

    @classmethod
    def of(cls, vocabulary: Vocabulary, vocab_size: int, is_multilingual: bool | None) -> "SpecialTokens":
        """Reads them off the tokenizer, since many fine-tuned checkpoints list them nowhere else."""
        pieces = vocabulary.ids_by_piece
        if missing := [name for name in _NAMES if f"<|{name}|>" not in pieces]:
            raise ValueError(f"the tokenizer has no <|{missing[0]}|>; use that of the Whisper model that it came from")
        ids = {name: pieces[f"<|{name}|>"] for name in _NAMES}
        languages = {}
        if is_multilingual or (is_multilingual is None and vocab_size != _ENGLISH_ONLY_VOCABULARY):
            added = (piece for piece, token in pieces.items() if token > ids["startoftranscript"])
            languages = {piece[2:-2]: pieces[piece] for piece in added if re.fullmatch(r"<\|[a-z]{2,3}\|>", piece)}
        return cls(
            eos=ids["endoftext"],
            start=ids["startoftranscript"],
            previous=ids["startofprev"],
            no_timestamps=ids["notimestamps"],
            tasks={task: ids[task] for task in TASKS},
            languages=dict(sorted(languages.items())),
        )

    @property
    def no_speech(self) -> int:
        """Its name differs between versions, and its place does not."""
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    def forced(self, forced_decoder_ids: Any) -> dict[str, str]:
        """The language and the task that a checkpoint's `forced_decoder_ids` name."""
        ids = {token for _, token in forced_decoder_ids or ()}
        kinds = {"language": self.languages, "task": self.tasks}
        return {kind: name for kind, named in kinds.items() for name, token in named.items() if token in ids}

    def language(self, given: Any) -> str | None:
        """The code for a code or an English name. None means that it is to be detected."""
        if given in (None, "auto"):
            return None if self.languages else "en"
        if not isinstance(given, str):
            raise ValueError(f"a language must be a code such as 'en', or None, got {given!r:.60}")
        name = given.lower().strip("<|>")
        known = self.languages or ["en"]
        code = name if name in known else language_codes().get(name)
        if code in known:
            return code
        if not self.languages:
            raise ValueError(f"this model knows only English, got language={given!r}; use one without .en in its name")
        raise ValueError(f"this model has no language {given!r}; {suggestion(name, known)}")

    def task(self, given: Any) -> str:
        """The checked task. None is to transcribe."""
        task = given or TASKS[0]
        if task not in TASKS:
            raise ValueError(f"task must be 'transcribe' or 'translate', got {given!r:.60}")
        if task == "translate" and not self.languages:
            raise ValueError("this model knows only English, so it cannot translate; use one without .en in its name")
        return task

    def prompt(self, vocabulary: Vocabulary, text: Any, most: int) -> list[int]:
        """The ids of a prompt, which may have `most` of them. Errors have no subject."""
        if not isinstance(text, str | None):
            raise ValueError(f"must be a text or None, got {text!r:.60}")
        if not text or text.isspace():
            return []
        check_text(text)
        [ids] = vocabulary.encode([" " + text.strip()])
        if special := [token for token in ids if token >= self.eos]:
            spelling = next(piece for piece, token in vocabulary.ids_by_piece.items() if token == special[0])
            raise ValueError(f"holds {spelling}, which the model would not take for text; leave it out")
        if len(ids) > most:
            raise ValueError(f"has {len(ids)} tokens, and the limit is {most}; shorten it")
        return ids

    def prefix(self, earlier: Sequence[int], language: str, task: str, timestamps: bool) -> list[int]:
        """What a window's search continues. `earlier` is the prompt and the text before the window."""
        prefix = [self.previous, *earlier, self.start] if earlier else [self.start]
        if self.languages:
            prefix += [self.languages[language], self.tasks[task]]
        return prefix if timestamps else [*prefix, self.no_timestamps]
