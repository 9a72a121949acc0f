"""One generated or scored sequence, on the host."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
import tokenizers
from jaxtyping import Float

from ..decoding.hypotheses import Hypotheses
from ..decoding.metrics import Metrics
from .engine.shapes import Request


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """What `Generator` gives for each input and rank. Lists and arrays have an entry for each token.

    Attributes:
        text: The generated tokens without special ones. None if there is no tokenizer.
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


def text_of(tokens: Sequence[int], tokenizer: tokenizers.Tokenizer | None) -> str | None:
    return None if tokenizer is None else tokenizer.decode(tokens, skip_special_tokens=True)


def results_of(found: Hypotheses, request: Request, tokenizer: tokenizers.Tokenizer | None) -> list[Result]:
    """`found` is one input's row, on the host."""

    def cut(weights: np.ndarray | None, width: int) -> np.ndarray | None:
        return None if weights is None else weights[..., :width].copy()

    results = []
    for rank, length in enumerate(found.lengths.tolist()):
        by_step = (found.tokens, found.token_log_probs, found.metrics, found.branches)
        tokens, log_probs, metrics, branches, own, cross = jax.tree.map(
            lambda array, at=(rank, slice(length)): array[at], (*by_step, found.attentions, found.cross_attentions)
        )
        result = Result(
            text=text_of(tokens.tolist(), tokenizer),
            tokens=tokens.tolist(),
            score=float(found.scores[rank]),
            token_log_probs=log_probs.tolist(),
            finish_reason=found.finish_reason[rank],
            metrics=jax.tree.map(np.copy, metrics),
            attentions=cut(own, len(request.prefix) + length - 1),
            cross_attentions=cut(cross, len(request.source or ())),
            branches=None if branches is None else branches.tolist(),
        )
        results.append(result)
    if found.live is not None:
        results += [dataclasses.replace(one, live=True) for one in results_of(found.live, request, tokenizer)]
    return results
