"""Beam search, greedy search and sampling over any step function, inside or outside jit."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import tokenizers
from jaxtyping import Array, ArrayLike, Int

from ..configs.sampling import Sampling
from ..configs.search import BeamSearch, Greedy, Search
from . import cache as caches
from . import loop as steps
from .hypotheses import Hypotheses
from .plan import Plan, split
from .prefixes import checked_prefix, is_traced, token_list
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
    tokenizer: tokenizers.Tokenizer | None = None,
    loop: Loop = "lax",
) -> Hypotheses:
    """Continues each row's prefix.

    Args:
        tokens_to_scores: `(token_ids [batch·beams, 1], cache) -> (logits or log-probs [batch·beams, vocab], cache)`.
        cache: Any pytree with one row for each input, holding its prefix up to, not including, the last token.
        prefix: Right-padded to `lengths`, with at least one token a row.
        config: One for all the rows, or one for each.
        tokenizer: Only stop strings and constraints on text need it.
        loop: "python" takes one step at a time, so that a debugger or `print` sees values. It cannot be jitted.
    """
    return _search(BeamSearch, tokens_to_scores, cache, prefix, lengths, config, tokenizer, loop)


def greedy_search(
    tokens_to_scores: TokensToScores,
    cache: Any,
    prefix: Int[ArrayLike, "batch width"],
    *,
    lengths: Int[ArrayLike, " batch"] | None = None,
    config: Greedy | Sequence[Greedy],
    tokenizer: tokenizers.Tokenizer | None = None,
    loop: Loop = "lax",
) -> Hypotheses:
    """Takes the best token at each step. Its arguments are those of `beam_search`."""
    return _search(Greedy, tokens_to_scores, cache, prefix, lengths, config, tokenizer, loop)


def sample(
    tokens_to_scores: TokensToScores,
    cache: Any,
    prefix: Int[ArrayLike, "batch width"],
    *,
    lengths: Int[ArrayLike, " batch"] | None = None,
    config: Sampling | Sequence[Sampling],
    key: Any,
    tokenizer: tokenizers.Tokenizer | None = None,
    loop: Loop = "lax",
) -> Hypotheses:
    """Draws `num_return_sequences` independent continuations of each row. Other arguments are `beam_search`'s.

    Args:
        key: A JAX key for each row, or one from which each row derives its own by its index.
    """
    return _search(Sampling, tokens_to_scores, cache, prefix, lengths, config, tokenizer, loop, key)


def _run(plan: Plan, tokens_to_scores: TokensToScores, state: SearchState) -> Hypotheses:
    state = steps.with_notes(plan, tokens_to_scores, state)
    state = jax.lax.while_loop(lambda s: ~s.done.all(), lambda s: steps.step(plan, tokens_to_scores, s), state)
    return steps.finish(plan, state)


_run_compiled = jax.jit(_run)


def _search(
    kind: type[Search],
    tokens_to_scores: TokensToScores,
    cache: Any,
    prefix: Any,
    lengths: Any,
    config: Any,
    tokenizer: tokenizers.Tokenizer | None,
    loop: Loop,
    key: Any = None,
) -> Hypotheses:
    prefix, lengths, rows = checked_prefix(prefix, lengths)
    configs = list(config) if isinstance(config, Sequence) else [config] * len(prefix)
    if len(configs) != len(prefix) or not all(isinstance(config, kind) for config in configs):
        raise ValueError(f"config must be a {kind.__name__}, or one for each of the {len(prefix)} rows")
    if loop not in ("lax", "python"):
        raise ValueError(f"loop must be 'lax' or 'python', got {loop!r}")
    plan, settings = split(configs, tokenizer)
    plan = jax.device_put(plan)
    settings = settings.with_key(key) if kind is Sampling else settings
    if plan.observes and isinstance(tokens_to_scores, DecoderScores):
        tokens_to_scores = tokens_to_scores.replace(attention=True)
    limit = caches.room(cache, settings.limit(lengths), lengths - 1)
    if not is_traced(limit) and (limit < 1).any():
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
    step, leaves = checked, jax.tree.leaves(tokens_to_scores)
    if isinstance(tokens_to_scores, DecoderScores) and all(isinstance(leaf, jax.Array) for leaf in leaves):
        jax.eval_shape(checked, state.last.token.reshape(-1, 1), state.cache)
        step = tokens_to_scores
    if plan.search.prompt_lookup_num_tokens and (step is checked or not hasattr(cache, "rewind")):
        raise ValueError("prompt lookup needs make_tokens_to_scores of a pytree decoder whose states have `rewind`")
    if loop == "python":
        while not state.done.all():
            state = steps.step(plan, step, state)
        return steps.finish(plan, state)
    # As an argument, a decoder compiles once for all its weights, even when the caller uses no jit.
    return (_run if step is checked else _run_compiled)(plan, step, state)
