"""Joins a checkpoint's generation defaults, a config and keyword options into one search config."""

from collections.abc import Mapping
from typing import Any

from .base import suggestion
from .search import BeamSearch, Greedy, Search

# They change no token.
_INERT = (
    *("transformers_version", "use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory"),
    *("compile_config", "disable_compile", "prefill_chunk_size", "continuous_batching_config"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold", "is_assistant"),
    *("assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
)
# In a checkpoint, they act only with do_sample.
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
# Each with the value that turns it off.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("do_sample", "renormalize_logits", "remove_invalid_values", "token_healing"), False),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "diversity_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), 1),
    **dict.fromkeys(("max_time", "stop_strings", "sequence_bias", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("watermarking_config", "dola_layers", "constraints", "force_words_ids"), None),
    "forced_decoder_ids": None,
}
# They say how a prefix starts, and are no part of a search.
START_TOKENS = ("bos_token_id", "decoder_start_token_id")
KNOWN = frozenset((*BeamSearch.field_names(), *START_TOKENS, *_SAMPLING, *_UNSUPPORTED))

_SAME_LIMIT = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}


def _is_off(name: str, value: Any) -> bool:
    return value is None or value == [] or value == _UNSUPPORTED.get(name)


def _inherited(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint's settings that the caller has not replaced."""
    kept = {
        name: value
        for name, value in defaults.items()
        if name not in (*given, *_INERT, *_SAMPLING, *START_TOKENS) and value is not None and not name.startswith("_")
    }
    for total, new in _SAME_LIMIT.items():
        if total in given:
            kept.pop(new, None)
        if new in given or new in kept:
            kept.pop(total, None)
    for name in kept.keys() - set(BeamSearch.field_names()):
        if not _is_off(name, value := kept.pop(name)):
            raise ValueError(
                f"the checkpoint's generation defaults set {name}={value!r}, which decodax does not implement; "
                f"pass {name}={_UNSUPPORTED.get(name)!r} to decode without it"
            )
    return kept


def resolve(defaults: Mapping[str, Any], config: Search | None, options: Mapping[str, Any]) -> Search:
    """Options win over the config's set fields, and those over the defaults. An option of None unsets one."""
    given: dict[str, Any] = {}
    if config is not None:
        fields = {name: getattr(config, name) for name in config.field_names()}
        given = {"do_sample": False, "num_beams": 1}  # The config's class chooses the strategy.
        given |= {name: value for name, value in fields.items() if value is not None}
    for total, new in _SAME_LIMIT.items():
        if total in options or new in options:
            given = {name: value for name, value in given.items() if name not in (total, new)}
    given |= options
    fields = _inherited(defaults, given)
    for name, value in given.items():
        if name not in KNOWN and name not in defaults and name not in _INERT:
            raise ValueError(
                f"there is no option {name!r}; {suggestion(name, [*BeamSearch.field_names(), *START_TOKENS])}"
            )
        if name in BeamSearch.field_names():
            fields |= {} if value is None else {name: value}
        elif name not in START_TOKENS and not _is_off(name, value):
            raise ValueError(f"decodax does not implement the option {name}={value!r}")
    if isinstance(config, BeamSearch) or fields.get("num_beams", 1) != 1:
        return BeamSearch(**fields)
    for name in set(fields) - set(Greedy.field_names()):
        value = fields.pop(name)
        # The checkpoint's beam settings lapse with its beams; the caller's would be ignored.
        if name in given and value != {"early_stopping": False}.get(name, 1):
            raise ValueError(f"{name}={value!r} needs beam search; pass num_beams of 2 or more")
    return Greedy(**fields)
