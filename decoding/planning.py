"""Divides search configs into a plan, which compiles, and per-row numbers, which do not."""

import copy
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..configs.search import DEFAULT_MAX_NEW_TOKENS, Search, as_tuple
from .beam import strategy as _beam  # noqa: F401 (importing them registers their strategies)
from .constraints.tables import Wanted, constraints_of
from .plan import Plan
from .processors import lists
from .sampling import strategies as _sampling  # noqa: F401
from .settings import UNLIMITED, Settings, as_count, as_number
from .strategy import build_strategy
from .vocabulary import Vocabulary

# Tables up to this size share a program.
_LOGIT_BIASES = 64
_PER_INPUT = (
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length", "eos_token_id", "pad_token_id"),
    *("logit_bias", "repetition_penalty", "presence_penalty", "frequency_penalty", "constraint"),
)


def most_steps(config: Search, prefix_length: int = 1) -> int:
    """The most tokens that a config asks for after a prefix of this length."""
    if config.max_new_tokens is None and config.max_length is not None:
        return config.max_length - prefix_length
    return config.max_new_tokens or DEFAULT_MAX_NEW_TOKENS


def fewest_steps(config: Search, limit: int) -> int:
    """How many tokens a search with this limit is sure to take, as far as its config tells."""
    if config.stop_strings or config.stop_sequences or config.processors or config.constraint is not None:
        return 0
    return min(config.min_new_tokens or 0, limit) if _eos(config) else limit


def _eos(config: Search) -> tuple[int, ...]:
    return tuple(dict.fromkeys(as_tuple(config.eos_token_id)))


def _padded(values: Sequence[Any], width: int, fill: int, dtype: Any) -> Any:
    return np.array([*values, *[fill] * (width - len(values))], dtype)


def _settings(config: Search, eos_width: int, bias_width: int) -> Settings:
    """One input's numbers, with no axis for the rows."""
    bias = config.logit_bias or ()
    numbers: dict[str, Any] = {
        "max_new_tokens": as_count(most_steps(config)),
        "max_length": as_count(config.max_length if config.max_new_tokens is None else None, UNLIMITED),
        "min_new_tokens": as_count(config.min_new_tokens),
        "min_length": as_count(config.min_length if config.min_new_tokens is None else None),
        "pad_token_id": as_count(config.pad_token_id),
        "eos_token_ids": _padded(_eos(config), eos_width, -1, np.int32),
        "bias_token_ids": _padded([token for token, _ in bias], bias_width, 0, np.int32),
        "biases": _padded([amount for _, amount in bias], bias_width, 0, np.float32),
        "repetition_penalty": as_number(config.repetition_penalty, 1),
        "presence_penalty": as_number(config.presence_penalty),
        "frequency_penalty": as_number(config.frequency_penalty),
    }
    return Settings(**numbers, strategy=build_strategy(config).numbers())


def _is_penalized(config: Search) -> bool:
    added = config.logit_bias or config.presence_penalty or config.frequency_penalty
    return bool(added) or config.repetition_penalty not in (None, 1)


def _without(config: Search, fields: Sequence[str]) -> Search:
    """A copy with None in these fields. It is not validated, since its class may not allow that."""
    blank = copy.copy(config)
    vars(blank).update(dict.fromkeys(fields))
    return blank


def _without_numbers(config: Search) -> Search:
    return _without(config, _PER_INPUT + build_strategy(config).per_input)


def _common_config(configs: Sequence[Search]) -> Search:
    """What the configs are without their per-input numbers, which must be one thing."""
    search, *others = set(map(_without_numbers, configs))
    strategy = build_strategy(search)
    if others:
        raise ValueError(f"the configs of one call may differ only in {', '.join(_PER_INPUT + strategy.per_input)}")
    if strategy.num_results > strategy.num_rows:
        raise ValueError(f"{strategy.num_results} results are wanted of a strategy with num_rows={strategy.num_rows}")
    if search.prompt_lookup_num_tokens and (strategy.reorders or strategy.measures):
        raise ValueError("prompt lookup serves only strategies that neither reorder their rows nor read metrics")
    return search


def needs_text(config: Search) -> bool:
    """Whether planning a config takes a tokenizer."""
    return bool(config.stop_strings) or (config.constraint is not None and config.constraint.holds_text())


def make_plan(
    configs: Sequence[Search], vocabulary: Vocabulary | None = None, normalize: bool = True
) -> tuple[Plan, Settings]:
    """The one plan of a config for each row, and their numbers. `normalize` holds where the configs leave it unset."""
    distinct = list(dict.fromkeys(configs))
    search = _common_config(distinct)
    wanted = [Wanted(config.constraint, _eos(config)) for config in distinct]
    constraints, starts = constraints_of(tuple(dict.fromkeys(wanted)), vocabulary)
    # Sampling's settings are swept and mixed, so turning one on must not compile.
    always = build_strategy(search).needs_key
    plan = Plan(
        search=_without(search, lists.FIELDS),
        builder=build_strategy.dispatch(type(search)),
        steps=max(map(most_steps, distinct)),
        normalize=normalize if search.normalize is None else search.normalize,
        has_minimum=always or any(config.min_new_tokens or config.min_length for config in distinct),
        has_penalties=always or any(map(_is_penalized, distinct)),
        lists=lists.token_lists(search, vocabulary),
        constraints=constraints,
    )
    eos_width = max(1, *(len(_eos(config)) for config in distinct))
    biases = max(_LOGIT_BIASES * plan.has_penalties, *(len(config.logit_bias or ()) for config in distinct))
    bias_width = biases and 1 << (biases - 1).bit_length()
    rows = [
        _settings(config, eos_width, bias_width).replace(constraint=starts.get(one))
        for config, one in zip(distinct, wanted, strict=True)
    ]
    places = {config: index for index, config in enumerate(distinct)}
    order = [places[config] for config in configs]
    return plan, jax.tree.map(lambda *values: np.array(values)[order], *rows)
