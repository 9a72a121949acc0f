import pytest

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
        ({"num_beams": 4}, {"do_sample": True}, "pass num_beams=1"),
        ({"do_sample": True}, {"num_beams": 4}, "do_sample=False"),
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
