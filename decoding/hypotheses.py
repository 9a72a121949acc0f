"""What a search returns."""

from typing import Any

import jax
import jax.core
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from .metrics import Metrics

REASONS = ("empty", "eos", "stop", "length", "context", "dead_end", "nan")
EMPTY, EOS, STOP, LENGTH, CONTEXT, DEAD_END, NAN = range(len(REASONS))
# Of the entropy sampler; "none" is padding.
BRANCHES = ("none", "greedy", "clarify", "explore", "resample", "adapt")


class Labels(struct.PyTreeNode, eq=False, repr=False):
    """An array of names that can pass through jit. `reasons == "eos"` works inside it and outside.

    Outside, one element is a string, and `tolist` and `np.asarray` give strings.
    """

    codes: Int[Array, "*shape"]
    names: tuple[str, ...] = struct.field(pytree_node=False)

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, Labels):
            return self.codes == other.codes
        if not isinstance(other, str):
            return np.asarray(self) == other
        if other not in self.names:
            raise ValueError(f"{other!r} is not one of {', '.join(self.names)}")
        return self.codes == self.names.index(other)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.array(self.names)[np.asarray(self.codes)], dtype)

    def __getitem__(self, index: Any) -> Any:
        part = Labels(self.codes[index], self.names)
        return part if part.shape or isinstance(part.codes, jax.core.Tracer) else part.tolist()

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self.codes)))

    def __repr__(self) -> str:
        return f"Labels({self.codes if isinstance(self.codes, jax.core.Tracer) else self.tolist()})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def tolist(self) -> Any:
        return np.asarray(self).tolist()


class Hypotheses(struct.PyTreeNode):
    """Each input's results: beams best first, and samples in the order drawn.

    Attributes:
        tokens: The generated ids, EOS included, and then padding.
        scores: What beam search ranked by; otherwise, the sum of `token_log_probs`. An empty result has -inf.
        token_log_probs: The model's own, before processors, and 0 under padding.
        metrics: With `output_metrics`, those of the step that chose each token.
        attentions: With `output_attentions`, that step's weight on each position of the prefix and the tokens.
        branches: The entropy sampler's, at each step.
        live: With `return_live`, the `num_beams` that were unfinished when the search stopped.
        trace: For `inspect`, each beam's move at each step.
    """

    tokens: Int[Array, "batch results steps"]
    lengths: Int[Array, "batch results"]
    scores: Float[Array, "batch results"]
    token_log_probs: Float[Array, "batch results steps"]
    finish_reason: Labels
    metrics: Metrics | None = None
    attentions: Float[Array, "batch results steps layers heads positions"] | None = None
    cross_attentions: Float[Array, "batch results steps layers heads source"] | None = None
    branches: Labels | None = None
    live: "Hypotheses | None" = None
    trace: Any = None
