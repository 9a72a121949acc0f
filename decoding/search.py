"""Beam and greedy search over any step function, inside or outside jit."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from ..configs.search import BeamSearch, Greedy, Search
from . import cache as caches
from . import loop as steps
from .hypotheses import Hypotheses
from .plan import Plan, split
from .prefixes import token_list
from .scores import DecoderScores, TokensToScores
from .state import SearchState

Loop = Literal["lax", "python"]


def beam_search(
    tokens_to_scores: TokensToScores,
    cache: Any,
    prefix: Int[ArrayLike, "batch width"],
    *,
    lengths: Int[ArrayLike, " batch"] | None = None,
    config: BeamSearch | Sequence[BeamSearch],
    loop: Loop = "lax",
) -> Hypotheses:
    """Continues each row's prefix.

    Args:
        tokens_to_scores: `(token_ids [batch·beams, 1], cache) -> (logits or log-probs [batch·beams, vocab], cache)`.
        cache: Any pytree with one row for each input, holding its prefix up to, not including, the last token.
        prefix: Right-padded to `lengths`, with at least one token a row.
        config: One for all the rows, or one for each.
        loop: "python" takes one step at a time, so that a debugger or `print` sees values. It cannot be jitted.
    """
    return _search(BeamSearch, tokens_to_scores, cache, prefix, lengths, config, loop)


def greedy_search(
    tokens_to_scores: TokensToScores,
    cache: Any,
    prefix: Int[ArrayLike, "batch width"],
    *,
    lengths: Int[ArrayLike, " batch"] | None = None,
    config: Greedy | Sequence[Greedy],
    loop: Loop = "lax",
) -> Hypotheses:
    """Takes the best token at each step. Its arguments are those of `beam_search`."""
    return _search(Greedy, tokens_to_scores, cache, prefix, lengths, config, loop)


def _traced(*values: Any) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def _checked_prefix(prefix: Any, lengths: Any) -> tuple[Array, Array, list[list[int]]]:
    """Both as int32 and, where they are concrete, the real tokens of each row."""
    prefix = prefix if _traced(prefix) else np.asarray(prefix)
    if prefix.ndim != 2 or not prefix.size or prefix.dtype.kind not in "iu":
        raise ValueError(f"prefix must be integers [batch, width], not empty, got {prefix.dtype}{list(prefix.shape)}")
    batch, width = prefix.shape
    lengths = np.full(batch, width) if lengths is None else lengths if _traced(lengths) else np.asarray(lengths)
    if lengths.shape != (batch,) or lengths.dtype.kind not in "iu":
        raise ValueError(f"lengths must be {batch} integers, one a row, got {lengths.dtype}{list(lengths.shape)}")
    rows = []
    for index, length in enumerate([] if _traced(prefix, lengths) else lengths):
        if not 1 <= length <= width:
            raise ValueError(f"input {index} has length {length}, but needs 1 to {width} tokens; give it a start token")
        rows.append(token_list(prefix[index, :length], f"input {index}"))
    return jnp.asarray(prefix).astype(jnp.int32), jnp.asarray(lengths).astype(jnp.int32), rows


def _run(plan: Plan, tokens_to_scores: TokensToScores, state: SearchState) -> Hypotheses:
    state = jax.lax.while_loop(lambda s: ~s.done.all(), lambda s: steps.step(plan, tokens_to_scores, s), state)
    return steps.finish(plan, state)


_run_compiled = jax.jit(_run, static_argnames="plan")


def _search(
    kind: type[Search], tokens_to_scores: TokensToScores, cache: Any, prefix: Any, lengths: Any, config: Any, loop: Loop
) -> Hypotheses:
    prefix, lengths, rows = _checked_prefix(prefix, lengths)
    configs = list(config) if isinstance(config, Sequence) else [config] * len(prefix)
    if len(configs) != len(prefix) or not all(isinstance(config, kind) for config in configs):
        raise ValueError(f"config must be a {kind.__name__}, or one for each of the {len(prefix)} rows")
    if loop not in ("lax", "python"):
        raise ValueError(f"loop must be 'lax' or 'python', got {loop!r}")
    plan, settings = split(configs)
    limit = caches.room(cache, settings.limit(lengths), lengths - 1)
    if not _traced(limit) and (limit < 1).any():
        row = int(limit.argmin())
        raise ValueError(
            f"input {row} has {lengths[row]} tokens, which leaves no room for another "
            "under max_length, max_sequence_length or the model's positions"
        )

    def checked(token_ids: Array, cache: Any) -> tuple[Any, ...]:
        # Only the scores tell the vocabulary's size.
        outputs = tokens_to_scores(token_ids, cache)
        for config in set(configs):
            config.check_ids(outputs[0].shape[-1])
        for index, row in enumerate(rows):
            token_list([max(row)], f"input {index}", outputs[0].shape[-1])
        return outputs

    state = steps.init(plan, cache, prefix, lengths, settings, limit)
    if loop == "python":
        while not state.done.all():
            state = steps.step(plan, checked, state)
        return steps.finish(plan, state)
    leaves = jax.tree.leaves(tokens_to_scores)
    if isinstance(tokens_to_scores, DecoderScores) and all(isinstance(leaf, jax.Array) for leaf in leaves):
        # As an argument, the decoder compiles once for all its weights, even when the caller uses no jit.
        jax.eval_shape(checked, state.last.token.reshape(-1, 1), state.cache)
        return _run_compiled(plan, tokens_to_scores, state)
    return _run(plan, checked, state)
