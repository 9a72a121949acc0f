"""One view of a `tokenizers.Tokenizer` or a transformers tokenizer: ids, texts, and the bytes that each id spells."""

import abc
import copy
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers

# Byte-level vocabularies spell printable bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)}
# Texts that seldom merge with what follows them.
_ANCHORS = ("", "\n", "0", "!", "a")


class Frame(NamedTuple):
    """The special tokens that a tokenizer puts around a text."""

    opening: list[int]
    closing: list[int]


class Vocabulary(abc.ABC):
    """Make one with `vocabulary_of`, which keeps its tables from call to call."""

    def __init__(self, tokenizer: Any, added_tokens: dict[int, Any]) -> None:
        self.tokenizer = tokenizer
        self.special_ids = frozenset(token for token, added in added_tokens.items() if added.special)

    @abc.abstractmethod
    def encode(self, texts: list[str], special: bool = False, target: bool = False) -> list[list[int]]:
        """Each text's ids. With `special` they are framed, as a source or as an encoder-decoder's `target`."""

    @abc.abstractmethod
    def decode(self, rows: list[list[int]], skip_special: bool = False, clean_up: bool = False) -> list[str]:
        """Each row's text. With `clean_up`, spaces before punctuation go, if the tokenizer is set to remove them."""

    @abc.abstractmethod
    def _marked(self, text: str) -> tuple[list[int], list[int]]:
        """A framed text's ids, and for each whether it belongs to the frame."""

    @property
    def cleans_up(self) -> bool:
        """Whether a later token can remove a space from the text so far."""
        return bool(getattr(self.tokenizer, "clean_up_tokenization_spaces", False))

    @property
    def longest_input(self) -> int | None:
        """The most tokens that the tokenizer says its model takes."""
        length = getattr(self.tokenizer, "model_max_length", None)
        return int(length) if length and length < 2**31 else None

    def frame(self, text: str = "a") -> Frame:
        """What stands before and after the text's own tokens."""
        ids, added = self._marked(text)
        own = [index for index, is_added in enumerate(added) if not is_added]
        return Frame(ids[: own[0]], ids[own[-1] + 1 :]) if own else Frame([], ids)

    @functools.cached_property
    def ids_by_piece(self) -> dict[str, int]:
        return self.tokenizer.get_vocab()

    @functools.cached_property
    def byte_ids(self) -> dict[int, int]:
        """The id of each byte, in a vocabulary that falls back on pieces such as <0xE7>."""
        found = {byte: self.ids_by_piece.get(f"<0x{byte:02X}>") for byte in range(256)}
        return {byte: token for byte, token in found.items() if token is not None}

    @functools.cached_property
    def spellings(self) -> list[bytes]:
        """What each id adds to a text that has begun. Special tokens have their spellings."""
        pieces = {token: piece for piece, token in self.ids_by_piece.items()}
        # Decoders drop the space before a text's first token, so each id follows another.
        lead = self.encode(["a"])[0] or [min(pieces)]
        start = len(self.decode([lead])[0])
        texts = self.decode([[*lead, token] for token in range(max(pieces) + 1)])
        return [_spelling(text[start:], pieces.get(token, "")) for token, text in enumerate(texts)]

    @functools.cached_property
    def _ordinary_ids(self) -> list[int]:
        return [token for token, spelling in enumerate(self.spellings) if spelling and token not in self.special_ids]

    @functools.cached_property
    def separates_tokens(self) -> bool:
        """Whether every token brings a space, as whole words do. No text can then follow without one."""
        return all(self.spellings[token].startswith(b" ") for token in self._ordinary_ids)

    @functools.cached_property
    def drops_first_space(self) -> bool:
        """Whether a text's first token loses its leading space, as under SentencePiece."""
        spaced = (token for token in self._ordinary_ids if re.match(rb" [!-~]", self.spellings[token]))
        token = next(spaced, None)
        return token is not None and not self.decode([[token]])[0].startswith(" ")

    def encode_after(self, texts: Sequence[str]) -> list[list[int]]:
        """For each text, ids that add exactly that to a text which has begun; failing that, its ids on its own."""
        found: dict[str, list[int]] = {}
        for anchor in _ANCHORS:
            missing = [text for text in texts if text not in found]
            if not missing:
                break
            lead, *rows = self.encode([anchor, *(anchor + text for text in missing)])
            for text, row in zip(missing, rows, strict=True):
                if b"".join(self.spellings[token] for token in row[len(lead) :]) == text.encode():
                    found[text] = row[len(lead) :]
        return [found[text] if text in found else self.encode([text])[0] for text in texts]


def _spelling(text: str, piece: str) -> bytes:
    if "\ufffd" not in text:
        return text.encode()
    # The token holds part of a character.
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return bytes(_BYTE_OF[letter] for letter in piece) if set(piece) <= _BYTE_OF.keys() else text.encode()


class _OfTokenizers(Vocabulary):
    def encode(self, texts: list[str], special: bool = False, target: bool = False) -> list[list[int]]:
        return [row.ids for row in self.tokenizer.encode_batch_fast(texts, add_special_tokens=special)]

    def decode(self, rows: list[list[int]], skip_special: bool = False, clean_up: bool = False) -> list[str]:
        return [self.tokenizer.decode(row, skip_special_tokens=skip_special) for row in rows]

    def _marked(self, text: str) -> tuple[list[int], list[int]]:
        encoding = self.tokenizer.encode(text)
        return encoding.ids, encoding.special_tokens_mask


class _OfTransformers(Vocabulary):
    def encode(self, texts: list[str], special: bool = False, target: bool = False) -> list[list[int]]:
        side = {"text_target" if target else "text": texts}
        return self.tokenizer(**side, add_special_tokens=special, verbose=False)["input_ids"] if texts else []

    def decode(self, rows: list[list[int]], skip_special: bool = False, clean_up: bool = False) -> list[str]:
        options = {"skip_special_tokens": skip_special, "clean_up_tokenization_spaces": None if clean_up else False}
        return [self.tokenizer.decode(row, **options) for row in rows]

    def _marked(self, text: str) -> tuple[list[int], list[int]]:
        encoding = self.tokenizer(text, return_special_tokens_mask=True, verbose=False)
        return encoding["input_ids"], encoding["special_tokens_mask"]


def check_tokenizer(tokenizer: Any) -> None:
    """Raises unless it is None or a tokenizer of either kind."""
    if not isinstance(tokenizer, tokenizers.Tokenizer | None) and not hasattr(tokenizer, "added_tokens_decoder"):
        raise TypeError(f"tokenizer must be one of transformers' or a tokenizers.Tokenizer, got {tokenizer!r:.60}")


def _added_tokens(tokenizer: Any) -> dict[int, Any]:
    plain = isinstance(tokenizer, tokenizers.Tokenizer)
    return tokenizer.get_added_tokens_decoder() if plain else tokenizer.added_tokens_decoder


@functools.lru_cache(maxsize=4)
def _vocabulary(tokenizer: Any, version: Any) -> Vocabulary:
    if not isinstance(tokenizer, tokenizers.Tokenizer):
        return _OfTransformers(tokenizer, _added_tokens(tokenizer))
    if tokenizer.truncation or tokenizer.padding:
        # Left over from training, they would act in silence.
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.no_truncation()
        tokenizer.no_padding()
    return _OfTokenizers(tokenizer, _added_tokens(tokenizer))


def vocabulary_of(tokenizer: Any) -> Vocabulary | None:
    """The same object for the same tokenizer, until that gains tokens or is set to cut or pad."""
    check_tokenizer(tokenizer)
    if tokenizer is None:
        return None
    cuts = isinstance(tokenizer, tokenizers.Tokenizer) and bool(tokenizer.truncation or tokenizer.padding)
    return _vocabulary(tokenizer, (len(_added_tokens(tokenizer)), cuts))
