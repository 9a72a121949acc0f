"""Corpus metrics of hypotheses against references, from 0 to 100. Their libraries are imported when first used."""

import functools
import itertools
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...configs.base import suggestion

# Each example's references.
References = Sequence[Sequence[str]]
# Figures by name, and the signatures of those that have one.
Scored = tuple[dict[str, float], dict[str, str]]
Metric = Callable[[list[str]], Scored]


def _sacrebleu(name: str, references: References) -> Metric:
    import sacrebleu

    kind = {"bleu": sacrebleu.BLEU, "chrf": sacrebleu.CHRF}[name]
    streams: Any = list(itertools.zip_longest(*references))
    metric = kind(references=streams)
    return lambda texts: ({name: metric.corpus_score(texts, None).score}, {name: str(metric.get_signature())})


def _rouge(references: References) -> Metric:
    from rouge_score import rouge_scorer

    letters = re.sub(r"[\W_]", "", "".join(itertools.chain(*references)))
    if 2 * len(letters.encode("ascii", "ignore")) < len(letters):
        raise ValueError("rouge-score reads only a to z and digits, and the references are in another script; use chrf")
    names = ["rouge1", "rouge2", "rougeL"]
    scorer = rouge_scorer.RougeScorer(names)

    def score(texts: list[str]) -> Scored:
        found = [scorer.score_multi(wanted, text) for wanted, text in zip(references, texts, strict=True)]
        return {name: 100 * statistics.fmean(one[name].fmeasure for one in found) for name in names}, {}

    return score


def _exact_match(references: References) -> Metric:
    def score(texts: list[str]) -> Scored:
        right = [text.strip() in map(str.strip, wanted) for wanted, text in zip(references, texts, strict=True)]
        return {"exact_match": 100 * statistics.fmean(right)}, {}

    return score


BUILT_IN: dict[str, Callable[[References], Metric]] = {
    "bleu": functools.partial(_sacrebleu, "bleu"),
    "chrf": functools.partial(_sacrebleu, "chrf"),
    "rouge": _rouge,
    "exact_match": _exact_match,
}


def check_metric(metric: Any) -> None:
    if not callable(metric) and metric not in list(BUILT_IN):
        raise ValueError(f"there is no metric {metric!r}; {suggestion(str(metric), BUILT_IN)}")


def build_metric(metric: Any, references: References, as_given: list[Any]) -> Metric:
    """From a name, or from `metric(hypotheses, references)`, which returns a number or a dict of them."""
    if not callable(metric):
        return BUILT_IN[metric](references)

    def score(texts: list[str]) -> Scored:
        found: Any = metric(list(texts), list(as_given))
        found = found if isinstance(found, Mapping) else {getattr(metric, "__name__", type(metric).__name__): found}
        return {name: float(value) for name, value in found.items()}, {}

    return score
