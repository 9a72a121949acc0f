"""Regexes and JSON schemas on the host, by llguidance. Each answer follows from its arguments alone."""

import collections
import functools
import json
import threading
import types
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, UInt8, UInt32

from ...configs.constraints import JsonSchema, Regex
from ...configs.extras import require
from ..vocabulary import Vocabulary
from .schemas import prepared

# Matchers are kept for this many calls: a step's parents, in each of the searches that may be running at once.
_CALLS_KEPT = 8


def _llguidance() -> Any:
    require("constraints", "llguidance")
    import llguidance

    return llguidance


def grammar_of(constraint: Regex | JsonSchema, lead: str) -> str:
    """The constraint in llguidance's Lark dialect, after the Lark expression `lead`."""
    if isinstance(constraint, Regex):
        [grammar] = json.loads(_llguidance().LLMatcher.grammar_from_regex(constraint.pattern))["grammars"]
        body = grammar["lark_grammar"].removeprefix("start:")
    else:
        body = "%json " + json.dumps(prepared(json.loads(constraint.schema)))
    # Without the option, fixed text could be spelled in one way only, which need not be the model's.
    return f'%llguidance {{"no_forcing": true}}\nstart: {lead} body\nbody: {body}'


class _Tokens(types.SimpleNamespace):
    """A vocabulary as llguidance reads one. It needs an EOS and a token for each byte, which follow the real ones."""

    def __call__(self, text: bytes) -> list[int]:
        return [self.eos_token_id - 256 + byte for byte in text]


def _guided_tokenizer(vocabulary: Vocabulary) -> Any:
    hidden = vocabulary.special_ids
    spellings = [b"" if token in hidden else spelling for token, spelling in enumerate(vocabulary.spellings)]
    spellings += [bytes([byte]) for byte in range(256)] + [b"\xff<end>"]
    tokens = _Tokens(tokens=spellings, eos_token_id=len(spellings) - 1, bos_token_id=None)
    llguidance = _llguidance()
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(tokens))


class Matchers:
    """Says what may follow a row's tokens. It keeps recent matchers, so a step costs one token, not a replay."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = _guided_tokenizer(vocabulary)
        self._size = len(vocabulary.spellings)
        self.words = -(-self._size // 32)
        self._start = functools.lru_cache(maxsize=64)(self._compile)
        self._recent: collections.deque[dict[tuple[bytes, bytes], Any]] = collections.deque(maxlen=_CALLS_KEPT)
        self._lock = threading.Lock()

    def _compile(self, grammar: bytes) -> Any:
        return _llguidance().LLMatcher(self._tokenizer, grammar.decode(), log_level=0)

    def problem(self, grammar: bytes) -> str:
        """Why the grammar cannot be enforced; empty if it can."""
        with self._lock:
            return self._start(grammar).get_error()

    def _kept(self, grammar: bytes, tokens: Int[np.ndarray, " length"]) -> Any:
        key = (grammar, tokens.tobytes())
        return next((kept[key] for kept in reversed(self._recent) if key in kept), None)

    def _matcher(self, grammar: bytes, tokens: Int[np.ndarray, " length"]) -> Any:
        """A new matcher that has read the tokens. One that they break is in its error state, and allows nothing."""
        parent = self._kept(grammar, tokens[:-1]) if len(tokens) else None
        matcher = (parent or self._start(grammar)).deep_copy()
        matcher.consume_tokens((tokens if parent is None else tokens[-1:]).tolist())
        return matcher

    def allowed(
        self, grammars: Any, chosen: Any, tokens: Any, starts: Any, ends: Any
    ) -> tuple[UInt32[np.ndarray, "rows words"], Bool[np.ndarray, " rows"]]:
        """For each row, a bit for each token that may come next, and whether its text is complete.

        Args:
            grammars: Rows of UTF-8, padded with zeros.
            chosen: Each row's grammar, or -1 if no answer is wanted for it.
            tokens: Each row's text is `tokens[row, starts[row] : ends[row]]`.
        """
        bits = np.zeros((len(chosen), self.words), np.uint32)
        complete = np.zeros(len(chosen), bool)
        matchers: dict[tuple[bytes, bytes], Any] = {}
        first_rows: dict[tuple[bytes, bytes], int] = {}
        with self._lock:
            for row, grammar, text in _asked(grammars, chosen, tokens, starts, ends):
                key = (grammar, text.tobytes())
                first = first_rows.setdefault(key, row)
                if first == row:
                    matchers[key] = matcher = self._matcher(grammar, text)
                    bits[row] = np.frombuffer(matcher.compute_bitmask(), np.uint32, self.words)
                    complete[row] = matcher.is_accepting()
                bits[row] = bits[first]
                complete[row] = complete[first]
            self._recent.append(matchers)
        bits[:, -1] &= np.uint32(2**32 - 1 >> -self._size % 32)
        return bits, complete

    def complete(self, grammars: Any, chosen: Any, tokens: Any, starts: Any, ends: Any) -> Bool[np.ndarray, " rows"]:
        """Whether each row's text is complete. The arguments are those of `allowed`."""
        complete = np.zeros(len(chosen), bool)
        with self._lock:
            for row, grammar, text in _asked(grammars, chosen, tokens, starts, ends):
                complete[row] = self._matcher(grammar, text).is_accepting()
        return complete


def _asked(grammars: Any, chosen: Any, tokens: Any, starts: Any, ends: Any) -> list[tuple[int, bytes, np.ndarray]]:
    """The index, grammar and generated tokens of each row that wants an answer."""
    grammars, chosen, tokens, starts, ends = map(np.asarray, (grammars, chosen, tokens, starts, ends))
    texts = {index: grammars[index].tobytes().rstrip(b"\0") for index in set(chosen.tolist()) - {-1}}
    rows = np.flatnonzero(chosen >= 0).tolist()
    return [(row, texts[chosen[row]], tokens[row, starts[row] : ends[row]]) for row in rows]


@functools.lru_cache(maxsize=4)
def matchers_of(vocabulary: Vocabulary) -> Matchers:
    """The same object for the same vocabulary, since it is a part of a program's identity."""
    return Matchers(vocabulary)


def as_table(grammars: list[bytes]) -> UInt8[np.ndarray, "grammars width"]:
    """Padded to powers of two, so that grammars of like sizes share a program."""
    width = 1 << max(max(map(len, grammars)) - 1, 2047).bit_length()
    rows = grammars + [b""] * ((1 << max(len(grammars) - 1, 1).bit_length()) - len(grammars))
    return np.frombuffer(b"".join(row.ljust(width, b"\0") for row in rows), np.uint8).reshape(-1, width)
