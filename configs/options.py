"""Joins a checkpoint's generation defaults, a config and keyword options into one search config."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from .base import suggestion
from .sampling import EntropySampling, Sampling
from .search import RULE_FIELDS, BeamSearch, Greedy, Search, as_tuple

# Keys of generation_config.json that change no token.
INERT = (
    *("transformers_version", "use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory"),
    *("compile_config", "disable_compile", "prefill_chunk_size", "continuous_batching_config"),
    *("output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold", "is_assistant"),
    *("assistant_lookbehind", "target_lookbehind", "assistant_ensemble_weight", "speculation_type"),
    *("attn_implementation", "chat_format", "max_window_size", "trust_remote_code"),
)
# Keys of generation_config.json that only transcribing reads.
OF_SPEECH = ("language", "task", "is_multilingual", "max_initial_timestamp_index")
# Each with the value that turns it off. In a checkpoint, these filters act only when sampling.
_UNSUPPORTED_FILTERS = {"top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_UNSUPPORTED: dict[str, Any] = {
    **_UNSUPPORTED_FILTERS,
    **dict.fromkeys(("renormalize_logits", "remove_invalid_values", "token_healing", "use_mtp"), False),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("max_time", "sequence_bias", "exponential_decay_length_penalty", "assistant_early_exit"), None),
    **dict.fromkeys(("watermarking_config", "dola_layers", "constraints", "force_words_ids"), None),
    "forced_decoder_ids": None,
}
# As keywords, these ask for what decodax does anyway.
_ALWAYS_SO = {"use_cache": True}
# They say how a prefix starts, and are no part of a search.
START_TOKENS = ("bos_token_id", "decoder_start_token_id")
_FIELDS = frozenset((*BeamSearch.field_names(), *EntropySampling.field_names()))
_ENTROPY_FIELDS = frozenset(EntropySampling.field_names()) - set(Sampling.field_names())
_DEFAULTS = {field.name: field.default for kind in (BeamSearch, EntropySampling) for field in dataclasses.fields(kind)}
KNOWN = frozenset((*_FIELDS, "do_sample", *START_TOKENS, *_UNSUPPORTED))

_SAME_LIMIT = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}
_DRAFTING = ("prompt_lookup_num_tokens", "max_matching_ngram_size")
# What a strategy without the field does anyway.
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "length_penalty", "top_p", "num_beam_groups"), (1,)),
    **dict.fromkeys(("top_k", "min_p", "early_stopping", "diversity_penalty", "return_live"), (0,)),
    "temperature": (0, 1),
}


def _is_off(name: str, value: Any) -> bool:
    return value is None or value == [] or value == (_UNSUPPORTED | _ALWAYS_SO).get(name)


def _over(weaker: Mapping[str, Any], stronger: Mapping[str, Any]) -> dict[str, Any]:
    """Both sets of fields. A length limit in either of its spellings replaces the weaker set's in both."""
    replaced = {name for pair in _SAME_LIMIT.items() if stronger.keys() & pair for name in pair}
    return {name: value for name, value in weaker.items() if name not in replaced} | dict(stronger)


def _named_strategy(config: Search | None, options: Mapping[str, Any]) -> tuple[Any, Any]:
    """`do_sample` and `num_beams` as far as the caller has said them, by keyword or by the config's class."""
    sampling = options.get("do_sample")
    num_beams = options.get("num_beams")
    if "do_sample" in options and sampling is None:
        sampling = False
    if "num_beams" in options and num_beams is None:
        num_beams = 1
    if config is not None:
        sampling = isinstance(config, Sampling) if sampling is None else sampling
        num_beams = getattr(config, "num_beams", 1) if num_beams is None else num_beams
    return sampling, num_beams


def _built_in_kind(defaults: Mapping[str, Any], config: Search | None, options: Mapping[str, Any]) -> type[Search]:
    """The caller's word wins: beams turn a checkpoint's sampling off, and sampling turns its beams off."""
    sampling, num_beams = _named_strategy(config, options)
    if sampling is None:
        sampling = num_beams in (None, 1) and (defaults.get("do_sample") or False)
    elif sampling and num_beams is None:
        num_beams = 1
    if num_beams is None:
        num_beams = defaults.get("num_beams") or 1
    if not isinstance(sampling, bool):
        raise ValueError(f"do_sample must be True or False, got {sampling!r}")
    if not sampling:
        return BeamSearch if isinstance(config, BeamSearch) or num_beams != 1 else Greedy
    if num_beams != 1:
        raise ValueError(
            f"do_sample=True with num_beams={num_beams} is beam sampling, which decodax does not implement; "
            "pass num_beams=1 to sample, or do_sample=False to search"
        )
    return EntropySampling if _ENTROPY_FIELDS & {*defaults, *options} else Sampling


def _kind(defaults: Mapping[str, Any], config: Search | None, options: Mapping[str, Any]) -> type[Search]:
    """The class of the config to make. The caller's own subclass is kept."""
    if config is not None and not isinstance(config, Greedy | BeamSearch | Sampling):
        if "do_sample" in options:
            raise ValueError(f"do_sample chooses among our strategies, so it cannot go with {type(config).__name__}")
        return type(config)
    kind = _built_in_kind(defaults, config, options)
    if isinstance(config, kind):
        return type(config)
    if config is not None and type(config) not in (Greedy, BeamSearch, Sampling, EntropySampling):
        if isinstance(config, Sampling) and issubclass(kind, Sampling):
            return type(config)
        raise ValueError(f"the options ask for {kind.__name__}, which would drop your {type(config).__name__}")
    return kind


def _check_given(kind: type[Search], given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Raises for anything of the caller's that the strategy would ignore."""
    for name, value in given.items():
        if name in (*kind.field_names(), *START_TOKENS, "do_sample"):
            continue
        if name not in KNOWN and name not in defaults and name not in INERT:
            raise ValueError(f"there is no option {name!r}; {suggestion(name, [*KNOWN, *kind.field_names()])}")
        if name not in _FIELDS and not _is_off(name, value):
            raise ValueError(f"decodax does not implement the option {name}={value!r}")
        if name in _FIELDS and value is not None and value not in _NEUTRAL.get(name, ()):
            needs = {BeamSearch: "beam search (num_beams of 2 or more)", EntropySampling: "sampling (do_sample=True)"}
            ways = " or ".join(way for owner, way in needs.items() if name in owner.field_names())
            raise ValueError(f"{name}={value!r} needs {ways}")


def _inherited(kind: type[Search], defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that the strategy has a field for. Those of another strategy or rule lapse."""
    harmless = (*given, *_FIELDS, *kind.field_names(), *INERT, *OF_SPEECH, *START_TOKENS, "do_sample")
    harmless += () if issubclass(kind, Sampling) else tuple(_UNSUPPORTED_FILTERS)
    for name, value in defaults.items():
        if name not in harmless and not name.startswith("_") and not _is_off(name, value):
            raise ValueError(
                f"the generation defaults set {name}={value!r}, which decodax does not implement; "
                f"pass {name}={_UNSUPPORTED.get(name)!r} to decode without it"
            )
    both = {**defaults, **given}
    lapsed = [name for name, rule in RULE_FIELDS.items() if (both.get("rule") or "transformers") != rule]
    if not kind.may_draft or both.get("output_metrics") or both.get("output_attentions"):
        lapsed += _DRAFTING
    if not both.get("prompt_lookup_num_tokens"):
        lapsed.append("max_matching_ngram_size")
    if defaults.get("num_beams") == 1:
        lapsed.append("num_beams")
    return {name: value for name, value in defaults.items() if name in kind.field_names() and name not in lapsed}


def resolve(
    defaults: Mapping[str, Any], config: Search | None, options: Mapping[str, Any], vocab_size: int | None = None
) -> Search:
    """Options win over the config's set fields, and those over the defaults. An option of None unsets one."""
    defaults = {name: value for name, value in defaults.items() if value is not None}
    kind = _kind(defaults, config, options)
    unset = [] if config is None else config.unset_fields()
    of_config = {} if config is None else {name: getattr(config, name) for name in config.field_names()}
    given = _over({name: value for name, value in of_config.items() if name not in unset}, options)
    _check_given(kind, given, defaults)
    merged = _over(_inherited(kind, defaults, given), given)
    fields: dict[str, Any] = {name: merged[name] for name in kind.field_names() if merged.get(name) is not None}
    for total, new in _SAME_LIMIT.items():
        if new in fields:
            fields.pop(total, None)
    if isinstance(config, kind):
        # Left out, a field that an option has unset would go back to a subclass's own default.
        changed = {field.name for field in dataclasses.fields(kind) if field.default != _DEFAULTS.get(field.name)}
        fields = dict.fromkeys(changed.difference(unset)) | fields
    search = kind(**fields)
    if vocab_size is None or "eos_token_id" in given:
        return search
    # A small model often keeps its family's EOS id, which it can never generate.
    possible = tuple(token for token in as_tuple(search.eos_token_id) if token < vocab_size)
    return search if possible == as_tuple(search.eos_token_id) else search.override(eos_token_id=possible or None)
