import dataclasses
import pickle

import numpy as np
import pytest
import tiny

import decodax


def test_configs_are_frozen_hashable_and_keyword_only():
    config = decodax.BeamSearch(eos_token_id=[1, 2], num_beams=np.int64(3))
    assert {config: "found"}[decodax.BeamSearch(eos_token_id=(1, 2), num_beams=3)] == "found"
    assert pickle.loads(pickle.dumps(config)) == config
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.num_beams = 2
    with pytest.raises(TypeError):
        decodax.SlidingWindow(4)


def test_an_override_changes_a_nested_field_of_a_copy():
    changed = tiny.DECODER.override({"block.attention.num_kv_heads": 1}, num_layers=5)
    assert (changed.block.attention.num_kv_heads, changed.num_layers) == (1, 5)
    assert tiny.DECODER.block.attention.num_kv_heads == 2


def test_overrides_that_are_valid_only_together_pass():
    assert tiny.DECODER.override({"num_heads": 3, "dim": 12, "block.attention.num_kv_heads": 3}).dim == 12


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block.atention.head_dim": 2}, "did you mean 'attention'"),
        ({"block.attention.num_kv_head": 2}, "did you mean 'num_kv_heads'"),
        ({"block.cross_attention.head_dim": 2}, "cross_attention is None"),
        ({"block.attention.num_kv_heads": 3}, "multiple of num_kv_heads=3"),
        ({"dim": 18}, "multiple of num_heads=4"),
        ({"dim": 12}, "even head_dim"),
        ({"dim": 16.0}, "dim must be int"),
        ({"num_layers": True}, "num_layers must be int"),
        ({"num_layers": 0}, "at least 1"),
        ({"block.dropout": 1.0}, r"in \[0, 1\)"),
        ({"block.norm.epsilon": float("nan")}, "must be float"),
        ({"block.feed_forward.activation": "gleu"}, "'gelu'"),
        ({"positions": decodax.LearnedPositions()}, "need max_positions"),
        ({"layer_masks": [decodax.Causal()] * 3}, "3 masks for 2 layers"),
        ({"layer_masks": [decodax.Causal()], "block.attention.mask": decodax.Causal()}, "left None"),
    ],
)
def test_a_wrong_field_or_value_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        tiny.DECODER.override(changes)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_beam": 2}, "did you mean 'num_beams'"),
        ({"num_beams": 2, "num_return_sequences": 3}, "exceeds num_beams"),
        ({"early_stopping": "always"}, "early_stopping"),
        ({"eos_token_id": -1}, "outside the vocabulary"),
        ({"bad_words_ids": [[]]}, "empty entry"),
    ],
)
def test_a_wrong_search_setting_is_named(fields, message):
    with pytest.raises(ValueError, match=message):
        decodax.BeamSearch(**fields)


def test_an_encoder_decoder_needs_cross_attention():
    with pytest.raises(ValueError, match="cross_attention"):
        tiny.SEQ2SEQ.override(decoder=tiny.DECODER)
