"""Joins a checkpoint's generation defaults, a config and keyword options into one search config."""

from collections.abc import Mapping
from typing import Any

from .base import suggestion
from .sampling import EntropySampling, Sampling
from .search import RULE_FIELDS, BeamSearch, Greedy, Search

# In a checkpoint, they change no token.
INERT = (
    *("transformers_version", "use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory"),
    *("compile_config", "disable_compile", "prefill_chunk_size", "continuous_batching_config"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold", "is_assistant"),
    *("assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
)
# Each with the value that turns it off. In a checkpoint, these filters act only when sampling.
_UNSUPPORTED_FILTERS = {"top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_UNSUPPORTED: dict[str, Any] = {
    **_UNSUPPORTED_FILTERS,
    **dict.fromkeys(("renormalize_logits", "remove_invalid_values", "token_healing"), False),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("max_time", "sequence_bias", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("watermarking_config", "dola_layers", "constraints", "force_words_ids"), None),
    "forced_decoder_ids": None,
}
# They say how a prefix starts, and are no part of a search.
START_TOKENS = ("bos_token_id", "decoder_start_token_id")
_FIELDS = frozenset((*BeamSearch.field_names(), *EntropySampling.field_names(), "do_sample"))
_ENTROPY_FIELDS = frozenset(EntropySampling.field_names()) - set(Sampling.field_names())
KNOWN = frozenset((*_FIELDS, *START_TOKENS, *_UNSUPPORTED)) - set(INERT)

_SAME_LIMIT = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}
# What a strategy without the field does anyway.
_NEUTRAL = {
    **dict.fromkeys(
        ("num_beams", "num_return_sequences", "length_penalty", "temperature", "top_p", "num_beam_groups"), 1
    ),
    **dict.fromkeys(("top_k", "min_p", "early_stopping", "diversity_penalty", "return_live"), 0),
}


def _is_off(name: str, value: Any) -> bool:
    return value is None or value == [] or value == _UNSUPPORTED.get(name)


def _inherited(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint's settings that the caller has not replaced."""
    lapsed = () if given.get("do_sample", defaults.get("do_sample")) else _UNSUPPORTED_FILTERS
    kept = {
        name: value
        for name, value in defaults.items()
        if name not in (*given, *INERT, *lapsed, *START_TOKENS) and value is not None and not name.startswith("_")
    }
    for total, new in _SAME_LIMIT.items():
        if total in given:
            kept.pop(new, None)
        if new in given or new in kept:
            kept.pop(total, None)
    for name, rule in RULE_FIELDS.items():
        if (given.get("rule") or kept.get("rule", "transformers")) != rule:
            kept.pop(name, None)
    for name in kept.keys() - _FIELDS:
        if not _is_off(name, value := kept.pop(name)):
            raise ValueError(
                f"the checkpoint's generation defaults set {name}={value!r}, which decodax does not implement; "
                f"pass {name}={_UNSUPPORTED.get(name)!r} to decode without it"
            )
    return kept


def _strategy(fields: dict[str, Any], config: Search | None) -> type[Search]:
    sampling, num_beams = fields.pop("do_sample", False), fields.get("num_beams", 1)
    if not isinstance(sampling, bool):
        raise ValueError(f"do_sample must be True or False, got {sampling!r}")
    if not sampling:
        return BeamSearch if isinstance(config, BeamSearch) or num_beams != 1 else Greedy
    if num_beams != 1:
        raise ValueError(
            f"do_sample=True with num_beams={num_beams} is beam sampling, which decodax does not implement; "
            "pass num_beams=1 to sample, or do_sample=False to search"
        )
    return EntropySampling if fields.keys() & _ENTROPY_FIELDS else Sampling


def resolve(defaults: Mapping[str, Any], config: Search | None, options: Mapping[str, Any]) -> Search:
    """Options win over the config's set fields, and those over the defaults. An option of None unsets one."""
    given: dict[str, Any] = {}
    if config is not None:
        fields = {name: getattr(config, name) for name in config.field_names()}
        given = {"do_sample": isinstance(config, Sampling), "num_beams": 1}  # Its class chooses the strategy.
        given |= {name: value for name, value in fields.items() if value is not None}
    for total, new in _SAME_LIMIT.items():
        if total in options or new in options:
            given = {name: value for name, value in given.items() if name not in (total, new)}
    given |= options
    fields = _inherited(defaults, given)
    for name, value in given.items():
        if name not in KNOWN and name not in defaults and name not in INERT:
            raise ValueError(f"there is no option {name!r}; {suggestion(name, [*_FIELDS, *START_TOKENS])}")
        if name in _FIELDS:
            fields |= {} if value is None else {name: value}
        elif name not in START_TOKENS and not _is_off(name, value):
            raise ValueError(f"decodax does not implement the option {name}={value!r}")
    strategy = _strategy(fields, config)
    for name in sorted(set(fields) - set(strategy.field_names())):
        # The checkpoint's settings lapse with its strategy; the caller's would be ignored.
        if (value := fields.pop(name)) != _NEUTRAL.get(name) and name in given:
            needs = {BeamSearch: "beam search (num_beams of 2 or more)", EntropySampling: "sampling (do_sample=True)"}
            ways = " or ".join(way for kind, way in needs.items() if name in kind.field_names())
            raise ValueError(f"{name}={value!r} needs {ways}")
    return strategy(**fields)
