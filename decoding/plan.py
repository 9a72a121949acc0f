"""Splits search configs into a plan, which compiles, and per-row numbers, which do not."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import tokenizers
from flax import struct

from ..configs.constraints import Constraint, Phrases
from ..configs.sampling import EntropySampling, Sampling
from ..configs.search import DEFAULT_MAX_NEW_TOKENS, BeamSearch, Search, as_tuple
from .constraints.automaton import Automaton
from .constraints.graphs import graph_of
from .processors.protocol import Processor
from .processors.stops import stop_strings
from .settings import Filters, Settings, Thresholds

_UNLIMITED = 2**30
# Tables up to this size share a program.
_LOGIT_BIASES = 64
_THRESHOLDS = ("low_entropy", "high_entropy", "low_varentropy", "high_varentropy", "entropy_gain")
_PER_ROW = (
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length", "eos_token_id", "pad_token_id"),
    *("logit_bias", "repetition_penalty", "presence_penalty", "frequency_penalty", "length_penalty"),
    *("diversity_penalty", "constraint"),
    *("temperature", "top_k", "top_p", "min_p", *_THRESHOLDS, "clarify_token_id"),
)


class Plan(struct.PyTreeNode, kw_only=True):
    """A pytree whose only arrays are the automaton's.

    Attributes:
        search: The config without its per-row numbers.
        steps: The most that any row may take.
        falls_back: A row that finishes nothing gives its live beams.
        keeps_trace: Results hold every beam's moves, and all the finished sequences.
    """

    search: Search = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)
    has_minimum: bool = struct.field(pytree_node=False)
    has_penalties: bool = struct.field(pytree_node=False)
    has_phrases: bool = struct.field(pytree_node=False)
    stop_strings: Processor | None = struct.field(pytree_node=False)
    falls_back: bool = struct.field(pytree_node=False)
    keeps_trace: bool = struct.field(pytree_node=False, default=False)
    automaton: Automaton | None

    @property
    def is_beam_search(self) -> bool:
        return isinstance(self.search, BeamSearch)

    @property
    def num_beams(self) -> int:
        """The rows of each input: its beams or its samples."""
        return self.search.num_beams if isinstance(self.search, BeamSearch) else self.num_results

    @property
    def beam_search(self) -> BeamSearch:
        assert isinstance(self.search, BeamSearch)
        return self.search

    @property
    def group_size(self) -> int:
        """Beams compete only within their group, and each sample is alone."""
        return self.num_beams // (self.beam_search.num_beam_groups or 1) if self.is_beam_search else 1

    @property
    def num_results(self) -> int:
        return getattr(self.search, "num_return_sequences", None) or 1

    @property
    def measures(self) -> bool:
        return self.search.output_metrics or isinstance(self.search, EntropySampling)

    @property
    def observes(self) -> bool:
        """Whether a step wants the model's attention scores, and leaves notes."""
        return self.measures or self.search.output_attentions


def most_steps(config: Search, prefix_length: int = 1) -> int:
    if config.max_length is not None:
        return config.max_length - prefix_length
    return config.max_new_tokens or DEFAULT_MAX_NEW_TOKENS


def _eos(config: Search) -> tuple[int, ...]:
    return tuple(dict.fromkeys(as_tuple(config.eos_token_id)))


@functools.lru_cache(maxsize=4)
def _automaton(
    constraints: tuple[tuple[Constraint | None, tuple[int, ...]], ...],
    tokenizer: tokenizers.Tokenizer | None,
    size: int,
) -> tuple[Automaton, dict[Any, int]]:
    """`size` is only a part of the cache's key, since a tokenizer can gain tokens."""
    automaton, starts = Automaton.of([graph_of(constraint, eos, tokenizer) for constraint, eos in constraints])
    return automaton, dict(zip(constraints, starts, strict=True))


def _row(config: Search, eos_width: int, bias_width: int) -> dict[str, Any]:
    def count(value: int | None, unset: int = 0) -> Any:
        return np.int32(unset if value is None else min(value, _UNLIMITED))

    def number(name: str, unset: float = 0) -> Any:
        return np.float32(unset if (value := getattr(config, name, None)) is None else value)

    eos, bias = _eos(config), config.logit_bias or ()
    row: dict[str, Any] = {
        "max_new_tokens": count(most_steps(config)),
        "max_length": count(config.max_length, _UNLIMITED),
        **{name: count(getattr(config, name)) for name in ("min_new_tokens", "min_length", "pad_token_id")},
        "eos_token_ids": np.array([*eos, *[-1] * (eos_width - len(eos))], np.int32),
        "bias_token_ids": np.array([token for token, _ in bias] + [0] * (bias_width - len(bias)), np.int32),
        "biases": np.array([amount for _, amount in bias] + [0] * (bias_width - len(bias)), np.float32),
        "repetition_penalty": number("repetition_penalty", 1),
        **{name: number(name) for name in ("presence_penalty", "frequency_penalty", "diversity_penalty")},
        "length_penalty": number("length_penalty", isinstance(config, BeamSearch)),
    }
    if isinstance(config, Sampling):
        row["filters"] = Filters(number("temperature", 1), count(config.top_k), number("top_p", 1), number("min_p"))
    if isinstance(config, EntropySampling):
        numbers = {name: number(name) for name in _THRESHOLDS}
        row["thresholds"] = Thresholds(**numbers, clarify_token_id=count(config.clarify_token_id, -1))
    return row


def _is_penalized(config: Search) -> bool:
    added = config.logit_bias or config.presence_penalty or config.frequency_penalty
    return bool(added) or config.repetition_penalty not in (None, 1)


def _without_numbers(config: Search) -> Search:
    blank = {field.name: field.default for field in dataclasses.fields(config) if field.name in _PER_ROW}
    # Groups are not valid without a penalty.
    return config.override(blank | ({"diversity_penalty": 1} if getattr(config, "diversity_penalty", 0) else {}))


def split(configs: Sequence[Search], tokenizer: tokenizers.Tokenizer | None = None) -> tuple[Plan, Settings]:
    """The one plan of a config for each row, and their numbers."""
    distinct = {config: index for index, config in enumerate(dict.fromkeys(configs))}
    search, *others = set(map(_without_numbers, distinct))
    if others:
        allowed = [name for name in _PER_ROW if name in search.field_names()]
        raise ValueError(f"the configs of one call may differ only in {', '.join(allowed)}")
    stops = None
    if strings := as_tuple(search.stop_strings):
        if tokenizer is None:
            raise ValueError("stop_strings needs a tokenizer; pass one, or give token ids as stop_sequences")
        stops = stop_strings(strings, tokenizer, tokenizer.get_vocab_size())
    automaton, starts = None, {}
    if any(config.constraint for config in distinct):
        constraints = tuple(dict.fromkeys((config.constraint, _eos(config)) for config in distinct))
        automaton, starts = _automaton(constraints, tokenizer, tokenizer.get_vocab_size() if tokenizer else 0)
    # Sampling's settings are swept and mixed, so turning one on must not compile.
    always = isinstance(search, Sampling)
    plan = Plan(
        search=search,
        steps=max(map(most_steps, distinct)),
        has_minimum=always or any(config.min_new_tokens or config.min_length for config in distinct),
        has_penalties=always or any(map(_is_penalized, distinct)),
        has_phrases=any(isinstance(config.constraint, Phrases) for config in distinct),
        stop_strings=stops,
        falls_back=getattr(search, "rule", None) != "axlearn",
        automaton=automaton,
    )
    eos_width = max(1, *(len(as_tuple(config.eos_token_id)) for config in distinct))
    biases = max(_LOGIT_BIASES * plan.has_penalties, *(len(config.logit_bias or ()) for config in distinct))
    rows = [Settings(**_row(config, eos_width, biases and 1 << (biases - 1).bit_length())) for config in distinct]
    if starts:
        firsts = [np.int32(starts[config.constraint, _eos(config)]) for config in distinct]
        rows = [row.replace(constraint_start=first) for row, first in zip(rows, firsts, strict=True)]
    order = [distinct[config] for config in configs]
    return plan, jax.tree.map(lambda *values: np.array(values)[order], *rows)
