import dataclasses

import pytest

import decodax
from decodax import BeamSearch, EntropySampling, Greedy, Sampling
from decodax.configs.options import resolve

DEFAULTS = {"num_beams": 4, "length_penalty": 2.0, "max_length": 142, "eos_token_id": 2, "transformers_version": "4"}
BEAMS = BeamSearch(num_beams=4, length_penalty=2.0, max_length=142, eos_token_id=2)


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (None, {}, BEAMS),
        (None, {"max_new_tokens": 5}, BEAMS.override(max_length=None, max_new_tokens=5)),
        (None, {"num_beams": 1}, Greedy(max_length=142, eos_token_id=2)),
        (None, {"eos_token_id": None, "do_sample": False}, BEAMS.override(eos_token_id=None)),
        (Greedy(), {}, Greedy(max_length=142, eos_token_id=2)),
        (Sampling(top_p=0.5), {}, Sampling(top_p=0.5, max_length=142, eos_token_id=2)),
        (Sampling(), {"low_entropy": 2}, EntropySampling(low_entropy=2, max_length=142, eos_token_id=2)),
        (BeamSearch(num_beams=2), {}, BEAMS.override(num_beams=2)),
        (BeamSearch(max_new_tokens=9), {"max_length": 7, "num_beams": 3}, BEAMS.override(num_beams=3, max_length=7)),
    ],
)
def test_options_win_over_the_config_and_the_config_over_the_checkpoint(config, options, expected):
    assert resolve(DEFAULTS, config, options) == expected


@pytest.mark.parametrize(
    ("defaults", "options", "message"),
    [
        ({}, {"num_beam": 2}, "did you mean 'num_beams'"),
        ({}, {"length_penalty": 2}, "needs beam search"),
        ({}, {"num_return_sequences": 2}, "needs beam search"),
        ({}, {"temperature": 0.5}, "temperature=0.5 needs sampling"),
        ({}, {"clarify_token_id": 3}, "needs sampling"),
        ({}, {"do_sample": True, "length_penalty": 2}, "needs beam search"),
        ({}, {"do_sample": "false"}, "True or False"),
        ({}, {"num_beams": 4, "do_sample": True}, "pass num_beams=1"),
        ({"do_sample": True, "num_beams": 4}, {}, "do_sample=False"),
        ({"use_mtp": True}, {}, "use_mtp=True"),
        ({}, {"use_cache": False}, "use_cache=False"),
        ({"do_sample": True, "typical_p": 0.9}, {}, "typical_p=0.9"),
        ({"guidance_scale": 2}, {}, "guidance_scale=2"),
        ({}, {"num_beams": 4, "num_beam_groups": 2}, "diversity_penalty"),
        ({"sequence_bias": [[[3], 1.0]]}, {}, "sequence_bias"),
        ({"future_option": 3}, {}, "future_option"),
    ],
)
def test_no_option_is_ignored(defaults, options, message):
    with pytest.raises(ValueError, match=message):
        resolve(defaults, None, options)


def test_an_unsupported_default_can_be_turned_off():
    defaults = {"do_sample": True, "top_p": 0.8, "typical_p": 0.9, "future_option": 3, "num_beam_groups": 1}
    assert resolve(defaults, None, {"do_sample": False, "future_option": None}) == Greedy()
    assert resolve(defaults, None, {"typical_p": None, "future_option": None}) == Sampling(top_p=0.8)


OWN = decodax.stateless(lambda scores, context: scores)


@pytest.mark.parametrize(
    ("defaults", "config", "expected"),
    [
        ({"processors": [OWN]}, Greedy(), Greedy(processors=[OWN])),
        ({"processors": [OWN]}, Greedy(processors=[]), Greedy()),
        ({"rule": "axlearn", "num_beams": 7}, BeamSearch(), BeamSearch(rule="axlearn", num_beams=7)),
        ({"rule": "axlearn", "num_beams": 7}, BeamSearch(rule="transformers", num_beams=4), BeamSearch()),
        ({"rule": "axlearn"}, BeamSearch().override(num_beams=2), BeamSearch(rule="axlearn", num_beams=2)),
        ({"num_beams": 1}, BeamSearch(), BeamSearch(num_beams=4)),
        ({"output_attentions": True}, None, Greedy(output_attentions=True)),
        ({"output_attentions": True}, Sampling(), Sampling(output_attentions=True)),
        ({"low_entropy": 2}, EntropySampling(), EntropySampling(low_entropy=2)),
        ({"prompt_lookup_num_tokens": 3}, Greedy(), Greedy(prompt_lookup_num_tokens=3)),
        ({"prompt_lookup_num_tokens": 3}, BeamSearch(), BeamSearch()),
    ],
)
def test_a_field_that_the_caller_did_not_set_never_overrides_even_after_json(defaults, config, expected):
    assert resolve(defaults, config, {}) == expected
    if config is not None:
        assert resolve(defaults, decodax.from_json(decodax.to_json(config)), {}) == expected


def test_a_stored_config_that_names_no_unset_field_has_set_them_all():
    stored = '{"decodax_format": 1, "config": {"@type": "BeamSearch", "num_beams": 4, "rule": "transformers"}}'
    assert resolve({"rule": "axlearn", "num_beams": 7}, decodax.from_json(stored), {}) == BeamSearch()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wide(BeamSearch):
    num_beams: int = 9
    note: str = ""


def test_a_subclass_is_kept_with_its_own_fields_and_defaults():
    assert resolve(DEFAULTS, Wide(), {"note": "x"}) == Wide(note="x", length_penalty=2, max_length=142, eos_token_id=2)
    with pytest.raises(ValueError, match="would drop your Wide"):
        resolve({}, Wide(), {"do_sample": True, "num_beams": 1})


@pytest.mark.parametrize(
    ("defaults", "options", "expected"),
    [
        ({"do_sample": True, "top_p": 0.9}, {"num_beams": 4}, BeamSearch()),
        ({"num_beams": 4}, {"do_sample": True}, Sampling()),
        ({}, {"use_cache": True}, Greedy()),
        ({"do_sample": True}, {"do_sample": False, "temperature": 0}, Greedy()),
        ({}, {"min_length": 9, "min_new_tokens": 2}, Greedy(min_new_tokens=2)),
        ({}, {"max_length": 9, "max_new_tokens": 2}, Greedy(max_new_tokens=2)),
        ({"chat_format": "chatml", "attn_implementation": "sdpa", "use_mtp": False}, {}, Greedy()),
        ({"eos_token_id": 50256}, {}, Greedy()),
        ({"eos_token_id": [50256, 3]}, {}, Greedy(eos_token_id=[3])),
    ],
)
def test_usual_calls_and_harmless_defaults_are_accepted(defaults, options, expected):
    assert resolve(defaults, None, options, vocab_size=32) == expected
