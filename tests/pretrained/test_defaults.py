import json

import families
import numpy as np
import pytest
import tiny

import decodax
from decodax.configs.options import resolve


@decodax.register
def saved_length_penalty(length, exponent):
    return length * exponent


def save(folder, defaults):
    decodax.Generator(tiny.model(families.CONFIGS["llama"]), defaults=defaults).save(folder)


@pytest.mark.parametrize(
    "defaults",
    [
        {"logit_bias": {5: 2.0, 17: -1}},
        {"logit_bias": {np.int32(5): np.float32(0.5)}, "eos_token_id": np.int64(1)},
        {"constraint": decodax.Choices(("w5", (6, 7)))},
        {"constraint": decodax.JsonSchema({"type": "boolean"})},
        {"num_beams": 2, "length_penalty_form": saved_length_penalty},
    ],
)
def test_defaults_open_as_they_were_saved(defaults, tmp_path):
    save(tmp_path, defaults)
    assert decodax.load(tmp_path).defaults == defaults


@pytest.mark.parametrize(
    "defaults",
    [
        {"logit_bias": ((5, 2.0),), "eos_token_id": (1, 2), "stop_strings": ("a", "b")},
        {"bad_words_ids": np.array([[5, 6]]), "suppress_tokens": range(3), "processors": ()},
    ],
)
def test_tuples_and_arrays_open_as_lists_that_give_the_same_search(defaults, tmp_path):
    save(tmp_path, defaults)
    assert resolve(decodax.load(tmp_path).defaults, None, {}) == resolve(defaults, None, {})


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ({"processors": [object()]}, "processors=.*cannot be saved"),
        ({"length_penalty_form": lambda length, exponent: length}, "@decodax.register"),
        ({"suppress_tokens": {5}}, "suppress_tokens=.*cannot be saved"),
        ({"logit_bias": {"5": 1.0}}, "keys must be token ids"),
        ({"sequence_bias": {(5, 6): 1.0}}, "keys are not all strings"),
        ({"num_beam": 2}, "did you mean 'num_beams'"),
    ],
)
def test_a_default_that_would_not_open_again_is_refused_before_anything_is_written(defaults, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        save(tmp_path / "new" / "folder", defaults)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("unused", [{"_from_model_config": True}, {"system_prompt": "hi", "mine": {"a": [1]}}])
def test_keys_that_nothing_acts_on_stay_out_of_the_defaults_and_are_written_back(unused, tmp_path):
    used = {"max_new_tokens": 2, "use_cache": True, "chat_format": "chatml", "attn_implementation": "sdpa"}
    save(tmp_path / "source", {})
    (tmp_path / "source/generation_config.json").write_text(json.dumps(used | unused))
    generator = decodax.load(tmp_path / "source")
    assert generator.defaults == used
    assert len(generator.generate([[5]])[0][0].tokens) == 2
    generator.save(tmp_path / "copy")
    assert json.loads((tmp_path / "copy/generation_config.json").read_text()) == used | unused


@pytest.mark.parametrize("edit", [{"logit_bias": {"five": 1}}, {"constraint": {"decodax_format": 1, "config": {}}}])
def test_a_default_that_was_edited_wrongly_is_named_with_its_file(edit, tmp_path):
    save(tmp_path, {})
    (tmp_path / "generation_config.json").write_text(json.dumps(edit))
    with pytest.raises(ValueError, match=f"generation_config.json has a {next(iter(edit))} that cannot be read"):
        decodax.load(tmp_path)
