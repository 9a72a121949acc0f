"""Corpus metrics of hypotheses against references, in percent. Their libraries are imported when first used."""

import collections
import itertools
import re
import statistics
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...configs.base import suggestion

BUILT_IN = ("bleu", "chrf", "rouge", "exact_match", "wer", "cer")
# Those of sacrebleu's that need no download and no other package.
BLEU_TOKENIZERS = ("13a", "intl", "zh", "char", "none")
# How Unicode's names begin for the scripts that put no space between words.
_HAN = ("CJK UNIFIED", "CJK COMPATIBILITY")
_OTHER_UNSPACED = (
    *("HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "BOPOMOFO", "YI "),
    *("THAI", "LAO ", "KHMER", "MYANMAR", "TIBETAN", "TAI ", "NEW TAI LUE", "JAVANESE", "BALINESE"),
)


class Scored(NamedTuple):
    """A metric's figures by name, and the signatures of those that have one."""

    figures: dict[str, float]
    signatures: dict[str, str]


# Each example's references.
References = Sequence[Sequence[str]]
Metric = Callable[[list[str]], Scored]


def _is_in(scripts: tuple[str, ...], character: str) -> bool:
    return unicodedata.name(character, "").startswith(scripts)


def _suitable_bleu_tokenizer(references: References) -> str:
    """The tokeniser for the script that most of the references are in: "zh", "char", or else sacrebleu's usual."""
    text = " ".join(itertools.chain.from_iterable(references))
    counts = collections.Counter(text)
    han = {character for character in counts if _is_in(_HAN, character)}
    others = {character for character in counts if _is_in(_OTHER_UNSPACED, character)}
    unspaced = sum(counts[character] for character in han | others)
    rest = text.translate({ord(character): " " for character in han | others})
    spaced_words = sum(any(map(str.isalpha, word)) for word in rest.split())
    if unspaced <= spaced_words:
        return "13a"
    # "zh" splits only Han characters. Chinese may quote a little kana, but Japanese is about half kana.
    is_chinese = sum(counts[character] for character in han) >= 0.9 * unspaced
    return "zh" if is_chinese else "char"


def _sacrebleu(name: str, references: References, **settings: Any) -> Metric:
    import sacrebleu

    kind = sacrebleu.BLEU if name == "bleu" else sacrebleu.CHRF
    streams: Any = list(itertools.zip_longest(*references))
    metric = kind(references=streams, **settings)

    def score(texts: list[str]) -> Scored:
        return Scored({name: metric.corpus_score(texts, None).score}, {name: str(metric.get_signature())})

    return score


def _rouge(references: References) -> Metric:
    from rouge_score import rouge_scorer

    letters = re.sub(r"[\W_]", "", "".join(itertools.chain.from_iterable(references)))
    readable = sum(letter.isascii() for letter in letters)
    if readable < len(letters) / 2:
        raise ValueError("rouge-score reads only a to z and digits, and the references are in another script; use chrf")
    names = ["rouge1", "rouge2", "rougeL"]
    scorer = rouge_scorer.RougeScorer(names)

    def score(texts: list[str]) -> Scored:
        found = [scorer.score_multi(wanted, text) for wanted, text in zip(references, texts, strict=True)]
        return Scored({name: 100 * statistics.fmean(one[name].fmeasure for one in found) for name in names}, {})

    return score


def _exact_match(references: References) -> Metric:
    def score(texts: list[str]) -> Scored:
        right = [text.strip() in map(str.strip, wanted) for wanted, text in zip(references, texts, strict=True)]
        return Scored({"exact_match": 100 * statistics.fmean(right)}, {})

    return score


def _error_rate(name: str, references: References) -> Metric:
    """jiwer's edits for each word or character of the references. Of several, an example's closest counts."""
    import jiwer

    align = jiwer.process_words if name == "wer" else jiwer.process_characters

    def edits(wanted: str, text: str) -> int:
        found = align(wanted, text)
        return found.substitutions + found.deletions + found.insertions

    def closest(wanted: Sequence[str], text: str) -> str:
        return wanted[0] if len(wanted) == 1 else min(wanted, key=lambda one: edits(one, text))

    def score(texts: list[str]) -> Scored:
        chosen = [closest(wanted, text) for wanted, text in zip(references, texts, strict=True)]
        return Scored({name: 100 * getattr(align(chosen, texts), name)}, {})

    return score


def _users_own(function: Callable[..., Any], references: list[Any]) -> Metric:
    def score(texts: list[str]) -> Scored:
        found = function(list(texts), list(references))
        if not isinstance(found, Mapping):
            found = {getattr(function, "__name__", type(function).__name__): found}
        return Scored({name: float(value) for name, value in found.items()}, {})

    return score


def check_metrics(metrics: Sequence[Any], bleu_tokenizer: str | None = None) -> None:
    """Raises unless each metric is a function or a known name, and `bleu_tokenizer` can serve one of them."""
    for metric in metrics:
        if not callable(metric) and metric not in BUILT_IN:
            raise ValueError(f"there is no metric {metric!r}; {suggestion(str(metric), BUILT_IN)}")
    if bleu_tokenizer is None:
        return
    if "bleu" not in metrics:
        raise ValueError(f"bleu_tokenizer={bleu_tokenizer!r} needs 'bleu' among the metrics; add it, or drop this")
    if bleu_tokenizer not in BLEU_TOKENIZERS:
        raise ValueError(
            f"bleu_tokenizer={bleu_tokenizer!r} is not available; "
            f"those that need no download or other package are {', '.join(BLEU_TOKENIZERS)}"
        )


def build_metric(metric: Any, references: References, as_given: list[Any], bleu_tokenizer: str | None = None) -> Metric:
    """The function that scores hypotheses against these references.

    Args:
        metric: A name in `BUILT_IN`, or `function(hypotheses, references)`, which returns a number or a dict of them.
        as_given: The references as such a function gets them.
        bleu_tokenizer: One of `BLEU_TOKENIZERS`. None takes the one that suits the references' script.
    """
    if callable(metric):
        return _users_own(metric, as_given)
    if metric == "bleu":
        return _sacrebleu("bleu", references, tokenize=bleu_tokenizer or _suitable_bleu_tokenizer(references))
    if metric == "chrf":
        return _sacrebleu("chrf", references)
    if metric in ("wer", "cer"):
        return _error_rate(metric, references)
    return _rouge(references) if metric == "rouge" else _exact_match(references)
