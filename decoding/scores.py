"""`tokens_to_scores`: all that search knows of a model."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from flax import struct
from jaxtyping import Array, Bool, Float, Int

from .model import ModelSpec

# (token_ids [rows, 1], cache) -> (logits or log-probs [rows, vocab], cache), and optionally extras for processors.
# Row b·K + k is beam k of input b.
TokensToScores = Callable[[Array, Any], tuple[Any, ...]]


@runtime_checkable
class Steppable(Protocol):
    def extend_step(self, states: Any, token_ids: Any, /) -> tuple[Any, Float[Array, "rows length vocab"]]: ...


class DecoderScores(struct.PyTreeNode):
    """A closure that is a pytree, so its weights can be arguments of a compiled search and not constants."""

    decoder: Steppable
    attention: bool = struct.field(pytree_node=False)

    def __call__(
        self, token_ids: Int[Array, "rows 1"], cache: Any, live: Bool[Array, " rows"] | None = None
    ) -> tuple[Any, ...]:
        """A decoder that `skips_idle_rows` is fed only the `live` ones."""
        observe = getattr(self.decoder, "observe_step", None) if self.attention else None
        step: Any = observe or self.decoder.extend_step
        if live is not None and observe is None and getattr(type(self.decoder), "skips_idle_rows", False):
            step = functools.partial(step, lengths=live.astype("int32"))
        cache, logits, *extras = step(cache, token_ids)
        return logits[:, -1], cache, *extras


def gives_logits(decoder: Any) -> bool:
    """Whether a decoder's scores are to be normalised. Only one under the model protocol can say otherwise."""
    spec = getattr(decoder, "spec", None)
    return spec.normalize if isinstance(spec, ModelSpec) else True


def make_tokens_to_scores(decoder: Steppable, *, attention: bool = False) -> TokensToScores:
    """Wraps anything with `extend_step(states, token_ids) -> (states, logits)`. Under jit, call it inside.

    With `attention`, the third value holds the scores from the decoder's `observe_step`. A search that needs them
    turns this on by itself, unless you wrap the result in a function of your own.
    """
    return DecoderScores(decoder, attention)
