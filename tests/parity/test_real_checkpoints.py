"""Real checkpoints on a few ragged inputs; benchmarks/parity.py compares hundreds."""

import os
import subprocess
import sys

import jax
import pytest
import torch
import transformers

import decodax

SENTENCES = [
    "The house is wonderful.",
    "After the storm, the café by the harbour stayed closed for 3 weeks, and nobody knew why.",
    "Could you tell me when the last train leaves?",
]
STORY = (
    "The town library reopened on Monday after a flood destroyed its ground floor last spring. Volunteers dried more "
    "than four thousand books by hand, and a local bakery paid for new shelves. The council says that the building "
    "now has pumps in the cellar and a wall along the river. Opening hours will be longer than before, and a room "
    "for children has been added upstairs. About two hundred people queued in the rain to be the first inside."
)
TRANSLATIONS = [f"translate English to German: {text}" for text in SENTENCES]
CHATS = [[{"role": "user", "content": text}] for text in SENTENCES]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY_AND_BEAMS = [{"max_new_tokens": 24}, {"max_new_tokens": 24, "num_beams": 4}]


@pytest.mark.parametrize(
    ("name", "inputs", "searches"),
    [
        ("google-t5/t5-small", TRANSLATIONS, GREEDY_AND_BEAMS),
        ("google/flan-t5-small", TRANSLATIONS, GREEDY_AND_BEAMS),
        ("openai-community/gpt2", SENTENCES, GREEDY_AND_BEAMS),
        (SMOL, [*SENTENCES[:2], *CHATS[1:]], GREEDY_AND_BEAMS),
        ("facebook/bart-large-cnn", [STORY, STORY[:180]], [{}]),
    ],
)
def test_a_real_checkpoint_gives_transformers_tokens(name, inputs, searches):
    generator, tokenizer = decodax.load(name), transformers.AutoTokenizer.from_pretrained(name)
    seq2seq = isinstance(generator.model, decodax.EncoderDecoder)
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    theirs = auto.from_pretrained(name, dtype=torch.float32)
    for options in searches:
        for item, (result,) in zip(inputs, generator.generate(inputs, **options), strict=True):
            if isinstance(item, str):
                batch = tokenizer(item, return_tensors="pt")
            else:
                batch = tokenizer.apply_chat_template(item, add_generation_prompt=True, return_tensors="pt")
            out = theirs.generate(**batch, **options, return_dict_in_generate=True, output_scores=True)
            assert result.tokens == out.sequences[0, 1 if seq2seq else batch["input_ids"].shape[1] :].tolist()
            if "sequences_scores" in out:
                assert result.score == pytest.approx(out.sequences_scores.item(), abs=1e-3)


def test_a_changed_checkpoint_opens_in_transformers_with_its_tokenizer_and_untied_head(tmp_path):
    generator = decodax.load("google/flan-t5-small")
    generator.model = jax.tree.map(lambda weight: weight * 1.02, generator.model)
    generator.save(tmp_path)
    batch = transformers.AutoTokenizer.from_pretrained(tmp_path)(TRANSLATIONS[1], return_tensors="pt")
    out = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path).generate(
        **batch, max_new_tokens=8, return_dict_in_generate=True, output_logits=True
    )
    expected = torch.cat(out.logits).log_softmax(-1).max(-1).values.tolist()
    assert generator.generate(TRANSLATIONS[1], max_new_tokens=8)[0][0].token_log_probs == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("name", "dtype"), [("openai-community/gpt2", "float32"), (SMOL, "bfloat16")])
def test_a_cached_model_loads_offline_in_less_than_one_and_a_half_times_its_size(name, dtype):
    decodax.load(name)
    code = f"""
import re, jax, decodax
def peak(): return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
load, _ = decodax.load, jax.numpy.zeros(1)
before, model = peak(), load({name!r}, dtype={dtype!r}).model
print((peak() - before) / sum(leaf.nbytes for leaf in jax.tree.leaves(model)))
"""
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, check=True
    )
    assert 1 <= float(done.stdout) < 1.5


def test_a_wrong_name_gives_one_line():
    with pytest.raises(FileNotFoundError, match=r"'google-t5/t5-smal' is (neither|not) a folder") as error:
        decodax.load("google-t5/t5-smal")
    assert "\n" not in str(error.value)
