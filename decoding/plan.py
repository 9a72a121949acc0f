"""Splits search configs into a plan, which compiles, and per-row numbers, which do not."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Float, Int

from ..configs.search import DEFAULT_MAX_NEW_TOKENS, BeamSearch, Search, as_ids

_UNLIMITED = 2**30
_PER_ROW = (
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length"),
    *("eos_token_id", "pad_token_id", "repetition_penalty", "length_penalty"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """`search` is the config without its per-row numbers, and `steps` is the most that any row may take."""

    search: Search
    steps: int
    has_minimum: bool
    has_repetition_penalty: bool

    @property
    def num_beams(self) -> int:
        return self.search.num_beams if isinstance(self.search, BeamSearch) else 1

    @property
    def num_results(self) -> int:
        return getattr(self.search, "num_return_sequences", None) or 1


class Settings(struct.PyTreeNode):
    """Each row's numbers. `eos_token_ids` is padded with -1."""

    max_new_tokens: Int[Array, " rows"]
    max_length: Int[Array, " rows"]
    min_new_tokens: Int[Array, " rows"]
    min_length: Int[Array, " rows"]
    pad_token_id: Int[Array, " rows"]
    eos_token_ids: Int[Array, "rows ids"]
    repetition_penalty: Float[Array, " rows"]
    length_penalty: Float[Array, " rows"]

    def limit(self, prefix_lengths: Int[ArrayLike, " rows"]) -> Int[Array, " rows"]:
        """The most tokens that the caller wants for each row."""
        return jnp.minimum(self.max_new_tokens, self.max_length - prefix_lengths)


def most_steps(config: Search, prefix_length: int = 1) -> int:
    if config.max_length is not None:
        return config.max_length - prefix_length
    return config.max_new_tokens or DEFAULT_MAX_NEW_TOKENS


def _row(config: Search, eos_width: int) -> dict[str, object]:
    eos, alpha = as_ids(config.eos_token_id), getattr(config, "length_penalty", 0.0)
    return {
        "max_new_tokens": np.int32(min(most_steps(config), _UNLIMITED)),
        "max_length": np.int32(min(config.max_length or _UNLIMITED, _UNLIMITED)),
        "min_new_tokens": np.int32(min(config.min_new_tokens or 0, _UNLIMITED)),
        "min_length": np.int32(min(config.min_length or 0, _UNLIMITED)),
        "pad_token_id": np.int32(config.pad_token_id or 0),
        "eos_token_ids": np.array([*eos, *[-1] * (eos_width - len(eos))], np.int32),
        "repetition_penalty": np.float32(config.repetition_penalty or 1),
        "length_penalty": np.float32(1 if alpha is None else alpha),
    }


def split(configs: Sequence[Search]) -> tuple[Plan, Settings]:
    """The one plan of a config for each row, and their numbers."""
    distinct = list(dict.fromkeys(configs))
    shared = {config.override({name: None for name in _PER_ROW if name in config.field_names()}) for config in distinct}
    if len(shared) != 1:
        raise ValueError(f"the configs of one call may differ only in {', '.join(_PER_ROW)}")
    plan = Plan(
        search=shared.pop(),
        steps=max(most_steps(config) for config in distinct),
        has_minimum=any(config.min_new_tokens or config.min_length for config in distinct),
        has_repetition_penalty=any(config.repetition_penalty not in (None, 1) for config in distinct),
    )
    eos_width = max(1, *(len(as_ids(config.eos_token_id)) for config in distinct))
    rows = {config: _row(config, eos_width) for config in distinct}
    columns: dict = {name: np.array([rows[config][name] for config in configs]) for name in rows[configs[0]]}
    return plan, Settings(**columns)
