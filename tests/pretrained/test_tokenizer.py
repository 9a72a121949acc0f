import io
import json
import shutil
import subprocess
import sys

import families
import pytest
import sentencepiece
import tiny
import tokenizers
import transformers

import decodax

TEXTS = ["the cat.\n", "  the\r\nmat ", "<think>the</s>cat", "猫 sat"]


def checkpoint(folder, family, **tokenizer_config):
    """A folder with weights, and no vocabulary yet."""
    sizes = ["encoder.vocab_size", "decoder.vocab_size"] if family == "t5" else ["vocab_size"]
    decodax.Generator(tiny.model(families.CONFIGS[family].override(dict.fromkeys(sizes, 400)))).save(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder


def ids_read(generator, item):
    [request] = generator.prepare_one([item], None)[1].requests
    return request.prefix if request.source is None else request.source.tolist()


def assert_transformers_ids(folder):
    """They hold after saving too."""
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    decodax.load(folder).save(folder / "again")
    for generator in map(decodax.load, (folder, folder / "again")):
        assert [ids_read(generator, text) for text in TEXTS] == theirs(TEXTS).input_ids
    return theirs


def test_a_t5_folder_gives_transformers_ids_where_its_tokenizer_json_alone_gives_others(tmp_path):
    plain = tokenizers.Tokenizer.from_str(tiny.metaspace().backend_tokenizer.to_str())
    plain.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    plain.save(str(checkpoint(tmp_path, "t5", extra_ids=2) / "tokenizer.json"))
    assert assert_transformers_ids(tmp_path)(TEXTS[0]).input_ids != plain.encode(TEXTS[0]).ids


def test_a_llama_folder_follows_its_config_in_chats_and_added_tokens(tmp_path):
    plain = tokenizers.Tokenizer.from_str(tiny.pieces().backend_tokenizer.to_str())
    plain.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    think = plain.get_vocab_size()
    config = {"legacy": False, "added_tokens_decoder": {think: {"content": "<think>", "special": False}}}
    config |= {
        "tokenizer_class": "LlamaTokenizer",
        "chat_template": "{% for m in messages %}{{ m.content }}</s>{% endfor %}",
    }
    plain.save(str(checkpoint(tmp_path, "llama", **config) / "tokenizer.json"))
    theirs = assert_transformers_ids(tmp_path)
    chat = [{"role": "user", "content": "the"}, {"role": "user", "content": "cat<think>"}]
    expected = theirs.apply_chat_template(chat, return_dict=False)
    assert ids_read(decodax.load(tmp_path), chat) == expected and think in expected
    assert expected != plain.encode("the</s>cat<think></s>", add_special_tokens=False).ids


def test_vocabulary_and_merges_files_are_enough(tmp_path):
    tiny.byte_level().backend_tokenizer.model.save(str(checkpoint(tmp_path, "gpt2")))
    assert assert_transformers_ids(tmp_path)(TEXTS).input_ids == tiny.byte_level()(TEXTS).input_ids


def test_a_sentencepiece_model_is_enough(tmp_path):
    model = io.BytesIO()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.SENTENCES), model_writer=model, vocab_size=30, minloglevel=2, **ids
    )
    (checkpoint(tmp_path, "t5") / "spiece.model").write_bytes(model.getvalue())
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode("the cat")
    assert assert_transformers_ids(tmp_path)("the cat").input_ids == [*expected, 1]


@pytest.mark.parametrize("family", ["qwen2", "llama"])
def test_a_users_own_tokenizer_opens_as_saved_even_after_its_folder_has_gone(family, tmp_path):
    decodax.Generator(tiny.model(families.CONFIGS[family]), tiny.tokenizer(closing=True)).save(tmp_path / "model")
    generator = decodax.load(tmp_path / "model")
    shutil.rmtree(tmp_path / "model")
    assert ids_read(generator, "w5 w9") == [5, 9, 1]


def test_special_tokens_that_are_stored_as_dicts_open(tmp_path):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": {"content": "</s>", "lstrip": False}}
    tiny.tokenizer().save(str(checkpoint(tmp_path, "llama", **config) / "tokenizer.json"))
    assert decodax.load(tmp_path).tokenizer.eos_token_id == 1


def test_no_code_of_a_checkpoint_is_run(tmp_path):
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    tiny.pieces().backend_tokenizer.save(str(checkpoint(tmp_path, "llama", **config) / "tokenizer.json"))
    (tmp_path / "own.py").write_text("raise SystemExit('the checkpoint ran')")
    generator = decodax.load(tmp_path)
    with pytest.raises(ValueError, match="code of its own, which decodax never runs; set gen"):
        generator.generate("the")
    generator.tokenizer = tiny.pieces()
    assert ids_read(generator, "the") == tiny.pieces()("the").input_ids


def test_transformers_is_imported_only_for_text_and_says_nothing(tmp_path):
    decodax.Generator(tiny.model(), tiny.tokenizer()).save(tmp_path)
    code = f"""
import sys, decodax
generator = decodax.load({str(tmp_path)!r})
print("transformers" in sys.modules)
print(generator.tokenizer("w5").input_ids)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False\n[5]\n", "")
