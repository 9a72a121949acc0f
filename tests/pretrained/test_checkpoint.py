import json
import os
import pathlib
import subprocess
import sys

import families
import jax
import numpy as np
import own_layer
import pytest
import safetensors.numpy
import tiny

import decodax
from decodax.pretrained.family import value_at
from decodax.pretrained.files import Files
from decodax.pretrained.tensors import export


def saved(folder, config=families.CONFIGS["llama"], tensors=None, **fields):
    """A checkpoint whose files were then edited."""
    decodax.Generator(tiny.model(config), tiny.tokenizer()).save(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    if tensors:
        path = folder / "model.safetensors"
        safetensors.numpy.save_file(tensors(safetensors.numpy.load_file(path)), path)
    return folder


def assert_same_weights(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("name", families.CONFIGS)
def test_a_known_family_is_saved_under_its_name_and_opens_again(name, tmp_path):
    loaded = decodax.load(saved(tmp_path / "new" / "folder", families.CONFIGS[name])).model
    assert json.loads((tmp_path / "new/folder/config.json").read_text())["model_type"] == name
    assert_same_weights(loaded, tiny.model(families.CONFIGS[name]))
    np.testing.assert_array_equal(families.logits(loaded), families.logits(tiny.model(families.CONFIGS[name])))


@pytest.mark.parametrize(
    "config",
    [
        tiny.SEQ2SEQ.override(share_embeddings=False),
        families.CONFIGS["llama"].override({"block.attention": own_layer.RunningMeanConfig()}),
        families.CONFIGS["llama"].override({"block.attention.mask": decodax.Chunked(size=4)}),
        families.CONFIGS["gpt2"].override(embedding_scale=2),
    ],
)
def test_a_model_that_no_family_expresses_opens_again_whole(config, tmp_path):
    generator = decodax.Generator(
        tiny.model(config), tiny.tokenizer(), defaults={"eos_token_id": 1}, tokenizer_config={"chat_template": "w3"}
    )
    generator.save(tmp_path)
    loaded = decodax.load(tmp_path)
    assert (loaded.model.config, loaded.defaults) == (config, generator.defaults)
    assert (loaded.tokenizer.chat_template, loaded.tokenizer_config) == ("w3", {})
    assert loaded.tokenizer.encode("w5") == [5]
    assert_same_weights(loaded.model, generator.model)


def test_a_checkpoint_of_format_1_still_gives_its_logits():
    folder = pathlib.Path(__file__).with_name("format_1")
    expected = json.loads((folder / "logits.json").read_text())
    np.testing.assert_allclose(families.logits(decodax.load(folder).model)[0, -1], expected, atol=2e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sharded_half_precision_weights_load_in_any_dtype(dtype, tmp_path):
    model = tiny.model(families.CONFIGS["llama"], dtype)
    decodax.Generator(model).save(tmp_path)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    shards = {name: f"part{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        safetensors.numpy.save_file(
            {name: tensors[name] for name in tensors if shards[name] == shard}, tmp_path / shard
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for wanted in ("float32", dtype):
        loaded = decodax.load(tmp_path, dtype=wanted).model
        found, expected = (export(one, None) for one in (loaded, model))
        assert all(np.array_equal(found[name], expected[name].astype(wanted)) for name in expected)
        assert {str(leaf.dtype) for leaf in jax.tree.leaves(loaded)} == {wanted}
    (tmp_path / "part1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="part1"):
        decodax.load(tmp_path)


EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def without(tensors, name):
    return {key: value for key, value in tensors.items() if key != name}


@pytest.mark.parametrize(
    ("edit", "tied"),
    [(lambda t: without(t, HEAD), True), (lambda t: t | {HEAD: t[EMBEDDING]}, True), (lambda t: t, False)],
)
def test_a_head_is_tied_unless_it_is_stored_with_other_values(edit, tied, tmp_path):
    model = decodax.load(saved(tmp_path, tensors=edit, tie_word_embeddings=True)).model
    assert (model.config.tie_embeddings, model.head is None) == (tied, tied)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": lambda t: without(t, HEAD)}, "lacks lm_head.weight"),
        ({"tensors": lambda t: t | {"model.extra.weight": t[NORM]}}, "no place in the model for model.extra.weight"),
        ({"tensors": lambda t: t | {NORM: t[NORM].astype(np.int8)}}, "model.norm.weight is stored as int8"),
        ({"intermediate_size": 25}, r"has shape \[24, 16\], but config.json implies \[25, 16\]"),
        ({"model_type": "mamba"}, "architecture 'mamba'; decodax loads t5, bart"),
        ({"model_type": ["llama"]}, r"architecture \['llama'\]"),
        ({"hidden_act": ["silu"]}, "config.json has a field that is missing or of the wrong kind"),
        ({"config": families.CONFIGS["t5"], "feed_forward_proj": None}, "of the wrong kind"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope type 'yarn'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_scaling": "linear"}, "rope settings"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_what_cannot_be_loaded_exactly_is_named_in_one_line(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message) as error:
        decodax.load(saved(tmp_path, **changes))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("share", [0, 0.01, 0.9])
def test_a_cut_off_file_is_named(name, share, tmp_path):
    path = saved(tmp_path) / name
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(ValueError, match=name):
        decodax.load(tmp_path)


def test_pickled_weights_are_never_opened(tmp_path):
    (saved(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"never unpickles.*save_pretrained"):
        decodax.load(tmp_path)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        decodax.load(tmp_path / "nowhere")


def test_old_configs_hold_the_generation_defaults_and_may_start_with_a_byte_order_mark(tmp_path):
    (saved(tmp_path, num_beams=3, eos_token_id=5, output_attentions=True) / "generation_config.json").unlink()
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text(), encoding="utf-8-sig")
    assert decodax.load(tmp_path).defaults.items() >= {"num_beams": 3, "eos_token_id": 5}.items()
    assert "output_attentions" not in decodax.load(tmp_path).defaults


def test_an_unsupported_generation_default_is_named(tmp_path):
    (saved(tmp_path) / "generation_config.json").write_text('{"encoder_no_repeat_ngram_size": 3}')
    with pytest.raises(ValueError, match="encoder_no_repeat_ngram_size=3"):
        decodax.load(tmp_path).generate("w5")


def test_a_failed_save_changes_nothing_and_a_good_one_keeps_the_users_files(tmp_path, monkeypatch):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def full_disk(*_):
        raise OSError("no space left")

    (saved(tmp_path / "old") / "notes.txt").write_text("mine")
    before, other = contents(), decodax.Generator(tiny.model())
    with monkeypatch.context() as patch:
        patch.setattr(safetensors.numpy, "save_file", full_disk)
        for name in ("old", "new"):
            with pytest.raises(OSError, match="no space"):
                other.save(tmp_path / name)
    assert contents() == before
    other.save(tmp_path / "old")
    assert (tmp_path / "old/notes.txt").read_text() == "mine"
    assert decodax.load(tmp_path / "old").model.config == tiny.DECODER
    assert decodax.load(tmp_path / "old").tokenizer is None


@pytest.mark.parametrize("tokenizer", [None, tiny.byte_tokenizer()])
def test_no_file_of_the_old_tokenizer_outlives_a_save(tokenizer, tmp_path):
    saved(tmp_path / "old")
    for name in ("chat_template.jinja", "special_tokens_map.json", "vocab.json", "merges.txt", "tokenizer.model"):
        (tmp_path / "old" / name).write_text("stale")
    contents = []
    for folder in (tmp_path / "old", tmp_path / "new"):
        decodax.Generator(tiny.model(), tokenizer).save(folder)
        contents.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert contents[0] == contents[1]


def test_a_save_during_a_load_is_noticed(tmp_path):
    source = Files(saved(tmp_path), None)
    saved(tmp_path, families.CONFIGS["gpt2"])
    with pytest.raises(ValueError, match="load it again"), source.weights():
        pass


@pytest.mark.parametrize("index", [{"weight_map": None}, {}, {"weight_map": ["a"]}, {"weight_map": {"a": 1}}])
def test_a_malformed_index_of_weights_is_named_and_can_be_saved_over(index, tmp_path):
    (saved(tmp_path) / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=r"index.json needs a weight_map.*copy it again"):
        decodax.load(tmp_path)
    assert_same_weights(decodax.load(saved(tmp_path)).model, tiny.model(families.CONFIGS["llama"]))


def test_a_git_lfs_pointer_and_a_file_in_place_of_a_folder_are_named(tmp_path):
    (saved(tmp_path) / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        decodax.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="name the folder"):
        decodax.load(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("llama", {"max_positions": 77, "positions.base": 50.0}),
        ("llama", {"block.attention.mask": decodax.Chunked(size=4)}),
        ("gpt2", {"embedding_scale": 2.0}),
        ("t5", {"decoder.output_scale": 0.5}),
    ],
)
def test_overrides_change_the_model_and_are_saved_with_it(name, overrides, tmp_path):
    config = families.CONFIGS[name]
    structure = jax.tree.structure(tiny.model(config.override(overrides)))
    expected = families.logits(structure.unflatten(jax.tree.leaves(tiny.model(config))))
    assert not np.allclose(expected, families.logits(tiny.model(config)))
    generator = decodax.load(saved(tmp_path, config), overrides=overrides)
    generator.save(tmp_path)
    for model in (generator.model, decodax.load(tmp_path).model):
        assert all(value_at(model.config, path) == value for path, value in overrides.items())
        np.testing.assert_array_equal(families.logits(model), families.logits(generator.model))
    np.testing.assert_array_equal(families.logits(generator.model), expected)


def test_an_overridden_start_token_replaces_that_of_the_defaults(tmp_path):
    generator = decodax.load(saved(tmp_path, families.CONFIGS["t5"]), overrides={"decoder_start_token_id": 7})
    assert generator.model.config.decoder_start_token_id == generator.defaults["decoder_start_token_id"] == 7


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_position": 7}, "did you mean 'max_positions'"),
        ({"vocab_size": 33}, "with the overrides of vocab_size, .* has shape"),
        ({"embedding_norm": decodax.NormConfig()}, "a llama checkpoint has no tensor"),
        ({"tie_embeddings": True}, "stores another head"),
        (["max_positions"], "must map dotted paths to values"),
    ],
)
def test_an_override_that_cannot_hold_is_refused(overrides, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        decodax.load(saved(tmp_path), overrides=overrides)


def test_saving_in_place_keeps_the_family_and_unused_fields_and_removes_old_shards(tmp_path):
    saved(tmp_path, families.CONFIGS["mistral"], sliding_window=None, task_specific_params={"mine": 1})
    shard = (tmp_path / "model.safetensors").rename(tmp_path / "shard.safetensors")
    index = {"weight_map": dict.fromkeys(safetensors.numpy.load_file(shard), shard.name)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    before = json.loads((tmp_path / "config.json").read_text())
    decodax.load(tmp_path).save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == before
    assert [path.name for path in tmp_path.glob("*safetensors*")] == ["model.safetensors"]


def test_a_model_that_could_not_be_loaded_again_is_not_saved(tmp_path):
    generator = decodax.load(saved(tmp_path))
    generator.model.embedding.set_value(jax.numpy.zeros((34, 16)))
    with pytest.raises(ValueError, match=r"no longer fits its config.*embedding"):
        generator.save(tmp_path)


def test_a_fresh_import_has_every_name_and_needs_no_torch():
    code = "import sys; from decodax import *; print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_whisper_is_saved_without_the_keys_biases_and_opens_with_the_same_logits(tmp_path):
    inputs = tiny.normal(1, 200, 8), tiny.ids(1, 9)
    loaded = decodax.load(saved(tmp_path, families.WHISPER)).model
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "whisper"
    expected = tiny.full_pass(tiny.model(families.WHISPER), *inputs)
    np.testing.assert_allclose(tiny.full_pass(loaded, *inputs), expected, atol=1e-5)
    (tmp_path / "preprocessor_config.json").write_text('{"sampling_rate": 8000}')
    with pytest.raises(ValueError, match="sampling_rate=8000, but the model reads only 16000"):
        decodax.load(tmp_path)
