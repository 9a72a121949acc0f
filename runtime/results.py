"""One generated sequence, on the host."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """What `Generator.generate` gives for each input and rank.

    Attributes:
        text: The generated tokens without special ones. None if there is no tokenizer.
        tokens: The generated ids only, EOS included.
        score: What beam search ranked by; for greedy search, the sum of `token_log_probs`.
        token_log_probs: The model's own, before processors.
        finish_reason: "eos", "length", "context", "dead_end", "nan" or "empty".
    """

    text: str | None
    tokens: list[int]
    score: float
    token_log_probs: list[float]
    finish_reason: str
