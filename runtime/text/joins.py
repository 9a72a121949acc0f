"""Where two texts meet. A tokenizer reads and writes whole texts, so neither side of a join can be handled alone."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...decoding.vocabulary import Vocabulary

# How many tokens of what precedes a text can bear on how it is written.
_CONTEXT = 16
# What transformers' clean-up reads beside a space that it removes, as in " n't" and " 've".
_CLEANED = " 'nvr"


class Prompt(NamedTuple):
    """Token ids and, if they are just what the tokenizer makes of a text, that text and whether it was framed."""

    ids: list[int]
    text: str | None = None
    framed: bool = False


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items two sequences start with alike."""
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def continued(vocabulary: Vocabulary, prompt: Prompt, text: str) -> list[int]:
    """The ids of a prompt followed by a text. Where both are texts, the prompt's last tokens may change."""
    if not text:
        return prompt.ids
    # The model goes on after a closing token, and no token reaches across one.
    if prompt.text is not None and not (prompt.framed and vocabulary.frame(prompt.text).closing):
        [whole] = vocabulary.encode([prompt.text + text], prompt.framed)
        # In a vocabulary of whole words, two that ran together would be an unknown one.
        if whole[: len(prompt.ids)] == prompt.ids or not vocabulary.separates_tokens:
            return whole
    if vocabulary.special_ids.issuperset(prompt.ids):
        return prompt.ids + vocabulary.encode([text])[0]
    return prompt.ids + vocabulary.encode_after([text])[0]


def _whole_characters(vocabulary: Vocabulary, ids: list[int]) -> list[int]:
    """The ids with U+FFFD in place of stray bytes. Byte fallback would give up on every character beside one."""
    byte_ids = vocabulary.byte_ids
    if not byte_ids.keys() >= set("\ufffd".encode()):
        return ids
    byte_of = {token: byte for byte, token in byte_ids.items()}
    mended: list[int] = []
    for is_byte, run in itertools.groupby(ids, byte_of.__contains__):
        if is_byte:
            text = bytes(byte_of[token] for token in run).decode(errors="replace")
            mended += [byte_ids[byte] for byte in text.encode()]
        else:
            mended += run
    return mended


def text_after(
    vocabulary: Vocabulary, before: Sequence[int], tokens: Sequence[int], skip_special: bool, clean_up: bool = True
) -> str:
    """What the tokens add to the text of the ids before them. Without `clean_up`, no space is removed."""

    def decode(ids: list[int]) -> str:
        [text] = vocabulary.decode([ids], skip_special, clean_up)
        if "\ufffd" in text:
            [text] = vocabulary.decode([_whole_characters(vocabulary, ids)], skip_special, clean_up)
        return text

    skipped = vocabulary.special_ids if skip_special else frozenset()
    latest = itertools.islice((token for token in reversed(before) if token not in skipped), _CONTEXT)
    context = list(latest)[::-1]
    whole = decode(context + [token for token in tokens if token not in skipped])
    # The context's own text may end otherwise: in half a character, or in a space that is now cleaned up.
    return whole[shared_length(whole, decode(context)) :]


def settled(vocabulary: Vocabulary, text: str) -> str:
    """The part of an unfinished text that no later token can change."""
    # The first bytes of a character decode as U+FFFD.
    return text.rstrip("\ufffd" + (_CLEANED if vocabulary.cleans_up else ""))
