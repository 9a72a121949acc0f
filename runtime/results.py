"""One generated or scored sequence, on the host."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from ..decoding.metrics import Metrics
from .engine.lane import Answer
from .engine.requests import Request


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """What `Generator` gives for each input and rank. Lists and arrays have an entry for each token.

    Attributes:
        text: What the tokens add to their prefix's text, a leading space included. None if there is no tokenizer.
        tokens: The generated ids only, EOS included.
        score: What beam search ranked by; otherwise, the sum of `token_log_probs`.
        token_log_probs: The model's own, before processors.
        finish_reason: "eos", "stop", "length", "context", "dead_end", "nan" or "empty".
        metrics: With `output_metrics`.
        attentions: With `output_attentions`, over the positions of the decoder's prefix and the tokens.
        branches: The entropy sampler's.
        live: True for the unfinished beams that `return_live` adds after the others.
    """

    text: str | None
    tokens: list[int]
    score: float
    token_log_probs: list[float]
    finish_reason: str
    metrics: Metrics | None = None
    attentions: Float[np.ndarray, "steps layers heads positions"] | None = None
    cross_attentions: Float[np.ndarray, "steps layers heads source"] | None = None
    branches: list[str] | None = None
    live: bool | None = None


def _cut(weights: np.ndarray | None, width: int) -> np.ndarray | None:
    return None if weights is None else weights[..., :width].copy()


def results_of(answer: Answer, text_of: Callable[[Request, Sequence[int]], str | None]) -> list[Result]:
    """One input's results. `text_of(request, tokens)` writes their texts."""
    request, found = answer

    def result(rank: int, length: int) -> Result:
        def own(by_step: Any) -> Any:
            return jax.tree.map(lambda array: array[rank, :length], by_step)

        tokens = own(found.tokens).tolist()
        return Result(
            text=text_of(request, tokens),
            tokens=tokens,
            score=float(found.scores[rank]),
            token_log_probs=own(found.token_log_probs).tolist(),
            finish_reason=found.finish_reason[rank],
            metrics=jax.tree.map(np.copy, own(found.metrics)),
            attentions=_cut(own(found.attentions), len(request.prefix) + length - 1),
            cross_attentions=_cut(own(found.cross_attentions), request.source_positions),
            branches=None if found.branches is None else own(found.branches).tolist(),
        )

    results = [result(rank, length) for rank, length in enumerate(found.lengths.tolist())]
    if found.live is not None:
        results += [dataclasses.replace(one, live=True) for one in results_of(Answer(request, found.live), text_of)]
    return results
