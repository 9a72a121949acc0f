"""Any strategy over any step function, inside or outside jit."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from ..configs.sampling import Sampling
from ..configs.search import BeamSearch, Greedy, Search
from ..layers.kernels.precision import full_float32
from . import cache as caches
from .bounded import BoundedJit
from .closures import run_compiled
from .control import step_while
from .finish import finish
from .hypotheses import Hypotheses
from .loop import init, step, stride_of, with_room_to_observe
from .plan import Plan
from .planning import make_plan
from .prefixes import checked_prefix, is_traced, token_list
from .scores import DecoderScores, TokensToScores, gives_logits
from .state import SearchState
from .vocabulary import vocabulary_of


def beam_search(
    tokens_to_scores: TokensToScores,
    cache: Any,
    prefix: Int[ArrayLike, "batch width"] | Sequence[Any],
    *,
    lengths: Int[ArrayLike, " batch"] | Sequence[int] | None = None,
    config: BeamSearch | Sequence[BeamSearch],
    tokenizer: Any = None,
    loop: str = "lax",
) -> Hypotheses:
    """Continues each row's prefix.

    Args:
        tokens_to_scores: `(token_ids [batch·beams, 1], cache) -> (logits or log-probs [batch·beams, vocab], cache)`.
        cache: Any pytree with one row for each input, holding its prefix up to, not including, the last token.
        prefix: Right-padded to `lengths`, with at least one token a row.
        config: One for all the rows, or one for each.
        tokenizer: One of transformers', or a `tokenizers.Tokenizer`. Only stop strings and constraints on text need it.
        loop: "python" takes one step at a time, so that a debugger or `print` sees values. It cannot be jitted.
    """
    _require(BeamSearch, config)
    return search(tokens_to_scores, cache, prefix, lengths=lengths, config=config, tokenizer=tokenizer, loop=loop)


def greedy_search(
    tokens_to_scores: TokensToScores,
    cache: Any,
    prefix: Int[ArrayLike, "batch width"] | Sequence[Any],
    *,
    lengths: Int[ArrayLike, " batch"] | Sequence[int] | None = None,
    config: Greedy | Sequence[Greedy],
    tokenizer: Any = None,
    loop: str = "lax",
) -> Hypotheses:
    """Takes the best token at each step. Its arguments are those of `beam_search`."""
    _require(Greedy, config)
    return search(tokens_to_scores, cache, prefix, lengths=lengths, config=config, tokenizer=tokenizer, loop=loop)


def sample(
    tokens_to_scores: TokensToScores,
    cache: Any,
    prefix: Int[ArrayLike, "batch width"] | Sequence[Any],
    *,
    lengths: Int[ArrayLike, " batch"] | Sequence[int] | None = None,
    config: Sampling | Sequence[Sampling],
    key: Any,
    tokenizer: Any = None,
    loop: str = "lax",
) -> Hypotheses:
    """Draws `num_return_sequences` independent continuations of each row. Other arguments are `beam_search`'s.

    Args:
        key: A JAX key for each row, or one from which each row derives its own by its index.
    """
    _require(Sampling, config)
    return search(
        tokens_to_scores, cache, prefix, lengths=lengths, config=config, key=key, tokenizer=tokenizer, loop=loop
    )


@full_float32()
def search(
    tokens_to_scores: TokensToScores,
    cache: Any,
    prefix: Int[ArrayLike, "batch width"] | Sequence[Any],
    *,
    lengths: Int[ArrayLike, " batch"] | Sequence[int] | None = None,
    config: Search | Sequence[Search],
    key: Any = None,
    tokenizer: Any = None,
    loop: str = "lax",
) -> Hypotheses:
    """Runs the strategy of the config's class, which may be your own. The arguments are those of `sample`."""
    _require(Search, config)
    if loop not in ("lax", "python"):
        raise ValueError(f"loop must be 'lax' or 'python', got {loop!r}")
    prefix, lengths, rows = checked_prefix(prefix, lengths)
    configs = list(config) if isinstance(config, Sequence) else [config] * len(prefix)
    if len(configs) != len(prefix):
        raise ValueError(f"config must be one config, or one for each of the {len(prefix)} rows, got {len(configs)}")
    decoder = tokens_to_scores.decoder if isinstance(tokens_to_scores, DecoderScores) else None
    plan, settings = make_plan(configs, vocabulary_of(tokenizer), gives_logits(decoder))
    plan = jax.device_put(plan)
    if plan.strategy.needs_key:
        settings = settings.with_key(key)
    elif key is not None:
        raise ValueError(f"{type(plan.search).__name__} draws nothing at random, so it takes no key")
    if plan.observes and isinstance(tokens_to_scores, DecoderScores):
        tokens_to_scores = tokens_to_scores.replace(attention=True)
    limit = _room(cache, settings.limit(lengths), lengths)
    state = _init(plan, cache, prefix, _writable_lengths(cache, lengths), settings, limit)

    def checked(token_ids: Array, cache: Any) -> tuple[Any, ...]:
        # Only the scores tell the vocabulary's size.
        outputs = tokens_to_scores(token_ids, cache)
        _check_ids(configs, rows, outputs[0].shape[-1])
        return outputs

    # As an argument, a decoder is traced once for all its weights, even when the caller uses no jit.
    is_argument = decoder is not None and all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(decoder))
    if is_argument:
        jax.eval_shape(checked, state.last.token.reshape(-1, 1), state.cache)
    elif plan.search.prompt_lookup_num_tokens:
        raise ValueError("prompt lookup needs make_tokens_to_scores of a pytree decoder whose states have `rewind`")
    if loop == "python":
        while not state.done.all():
            state = step(plan, tokens_to_scores if is_argument else checked, state)
        return _finish(plan, state)
    if is_argument:
        return _run_with_decoder(plan, tokens_to_scores, state)
    return run_compiled(lambda plan, state: _run(plan, checked, state), plan, state)


def _require(kind: type[Search], config: Any) -> None:
    if not all(isinstance(one, kind) for one in (config if isinstance(config, Sequence) else [config])):
        raise ValueError(f"config must be a {kind.__name__}, or one for each row, got {config!r:.80}")


def _room(cache: Any, wanted: Any, lengths: Int[Array, " batch"]) -> Any:
    """The most steps for each row. Raises if that is concrete, and leaves a row none."""
    limit = caches.room(cache, wanted, lengths - 1)
    if not is_traced(limit) and (limit < 1).any():
        row = int(limit.argmin())
        raise ValueError(
            f"input {row} has {lengths[row]} tokens, which leaves no room for another "
            "under max_length, max_sequence_length or the model's positions"
        )
    return limit


def _writable_lengths(cache: Any, lengths: Int[Array, " batch"]) -> Int[Array, " batch"]:
    """The lengths, unless they differ under a cache with one write index. Under jit they then become 0, a fault."""
    if (path := caches.shared_index(cache)) is None:
        return lengths
    even = (lengths == lengths[0]).all()
    if not is_traced(even) and not even:
        raise ValueError(
            f"the prefixes have unequal lengths, but the cache writes every row at the one index {path}; "
            "decodax.StepModel gives each row its own"
        )
    return jnp.where(even, lengths, 0)


def _check_ids(configs: Sequence[Search], rows: list[list[int]], vocab_size: int) -> None:
    for config in set(configs):
        config.check_ids(vocab_size)
    for index, row in enumerate(rows):
        token_list([max(row)], f"input {index}", vocab_size)


def _run(plan: Plan, tokens_to_scores: TokensToScores, state: SearchState) -> Hypotheses:
    state = with_room_to_observe(plan, tokens_to_scores, state)
    step_once = functools.partial(step, plan, tokens_to_scores)
    state = step_while(lambda state: ~state.done.all(), step_once, state, stride_of(plan))
    return finish(plan, state)


_init = BoundedJit(init)
_finish = BoundedJit(finish)
_run_with_decoder = BoundedJit(_run)
