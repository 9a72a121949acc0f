import dataclasses
import json

import own_layer
import pytest
import tiny

import decodax
from decodax.configs import presets


@decodax.register
def even_keys(query, key):
    return key.position % 2 == 0


@pytest.mark.parametrize(
    "config",
    [
        tiny.SEQ2SEQ,
        presets.BART,
        decodax.BeamSearch(bad_words_ids=[[1, 2], [3]], early_stopping="never"),
        tiny.DECODER.override({"block.attention": own_layer.RunningMeanConfig(gain=2)}),
        decodax.Causal() & (decodax.SlidingWindow(size=3) | decodax.MaskFunction(function=even_keys)),
    ],
)
def test_json_gives_the_same_config_back(config):
    assert decodax.from_json(decodax.to_json(config)) == config
    assert decodax.from_json(decodax.to_json(config).encode("utf-8-sig")) == config


def test_a_newer_format_or_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="format 2"):
        decodax.from_json(json.dumps({"decodax_format": 2, "config": {}}))
    with pytest.raises(ValueError, match=r"'os\.system' is not registered"):
        decodax.from_json(json.dumps({"decodax_format": 1, "config": {"@type": "os.system"}}))


def test_only_registered_things_are_written():
    with pytest.raises(ValueError, match=r"decodax\.register"):
        decodax.to_json(decodax.MaskFunction(function=lambda query, key: True))


def test_a_name_cannot_be_taken_from_another_module():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Causal(decodax.Config):
        pass

    with pytest.raises(ValueError, match="already registered"):
        decodax.register(Causal)
