"""What a search returns."""

from typing import Any

import jax
import jax.core
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

REASONS = ("empty", "eos", "stop", "length", "context", "dead_end", "nan")
EMPTY, EOS, STOP, LENGTH, CONTEXT, DEAD_END, NAN = range(len(REASONS))


class FinishReasons(struct.PyTreeNode, eq=False, repr=False):
    """An array of reasons that can pass through jit. `reasons == "eos"` works inside it and outside.

    Outside, one element is a string, and `tolist` and `np.asarray` give strings.
    """

    codes: Int[Array, "*shape"]

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, FinishReasons):
            return self.codes == other.codes
        if not isinstance(other, str):
            return np.asarray(self) == other
        if other not in REASONS:
            raise ValueError(f"{other!r} is not a finish reason; they are {', '.join(REASONS)}")
        return self.codes == REASONS.index(other)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.array(REASONS)[np.asarray(self.codes)], dtype)

    def __getitem__(self, index: Any) -> Any:
        part = FinishReasons(self.codes[index])
        return part if part.shape or isinstance(part.codes, jax.core.Tracer) else part.tolist()

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self.codes)))

    def __repr__(self) -> str:
        return f"FinishReasons({self.codes if isinstance(self.codes, jax.core.Tracer) else self.tolist()})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def tolist(self) -> Any:
        return np.asarray(self).tolist()


class Hypotheses(struct.PyTreeNode):
    """Each input's results, best first.

    Attributes:
        tokens: The generated ids, EOS included, and then padding.
        scores: What beam search ranked by; for greedy search, the sum of `token_log_probs`. An empty slot has -inf.
        token_log_probs: The model's own, before processors, and 0 under padding.
    """

    tokens: Int[Array, "batch results steps"]
    lengths: Int[Array, "batch results"]
    scores: Float[Array, "batch results"]
    token_log_probs: Float[Array, "batch results steps"]
    finish_reason: FinishReasons
