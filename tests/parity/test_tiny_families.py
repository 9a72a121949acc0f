"""Random models that transformers wrote, and models of ours that it opens."""

import json

import drawing
import families
import numpy as np
import pytest
import tiny
import torch
import transformers

import decodax

LLAMA = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
T5 = {
    "vocab_size": 32,
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 24,
    "num_layers": 2,
    "num_heads": 3,
    "decoder_start_token_id": 0,
}
BART = {
    "vocab_size": 32,
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 20,
}
GPT2 = {"vocab_size": 32, "n_embd": 16, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 1}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
CASES = {
    "t5": ("t5", T5 | {"relative_attention_max_distance": 20, "num_decoder_layers": 1}),
    "t5-1.1": ("t5", T5 | {"d_kv": 64, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("bart", BART),
    "bart-scaled": ("bart", BART | {"scale_embedding": True, "activation_function": "relu"}),
    "gpt2": ("gpt2", GPT2),
    "gpt2-untied": ("gpt2", GPT2 | {"tie_word_embeddings": False, "scale_attn_weights": False, "n_inner": 20}),
    "llama3": ("llama", LLAMA | {"rope_parameters": LLAMA3}),
    "llama-linear": (
        "llama",
        LLAMA
        | {
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
        },
    ),
    "mistral": ("mistral", LLAMA | {"sliding_window": 5, "head_dim": 6}),
    "mistral-full": ("mistral", LLAMA | {"sliding_window": None}),
    "qwen2": ("qwen2", LLAMA | WINDOWS),
    "qwen3": ("qwen3", LLAMA | {"head_dim": 64, "rms_norm_eps": 0.01, "tie_word_embeddings": True}),
}


def auto(config):
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def written(case, folder, dtype=torch.float32, **options):
    config = transformers.AutoConfig.for_model(CASES[case][0], **CASES[case][1])
    torch.manual_seed(0)
    model = auto(config).from_config(config)
    for name, tensor in model.state_dict().items():
        tensor.normal_(float(tensor.ndim == 1 and name.endswith("weight")), 0.25)
    model.to(dtype).save_pretrained(folder, **options)
    return opened(folder)


def opened(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = auto(config).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return model.eval()


def assert_same_logits(ours, theirs, length=40):
    ids = tiny.ids(1, length)
    names = ("input_ids", "decoder_input_ids")[: 1 + theirs.config.is_encoder_decoder]
    expected = theirs(**dict.fromkeys(names, torch.tensor(ids).long())).logits.detach()
    np.testing.assert_allclose(tiny.full_pass(ours, *[ids] * len(names)), expected, atol=1e-4)


def assert_same_tokens(generator, theirs, **options):
    rows = [(tiny.ids(length, seed=length) % 29 + 3).tolist() for length in (1, 4, 11)]
    for row, results in zip(rows, generator.generate(rows, **options), strict=True):
        expected = theirs.generate(torch.tensor([row]), **options)[
            :, 1 if theirs.config.is_encoder_decoder else len(row) :
        ]
        assert [result.tokens for result in results] == [
            tokens[: len(r.tokens)].tolist() for tokens, r in zip(expected, results, strict=True)
        ]
        assert max(len(result.tokens) for result in results) == expected.shape[1]


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_matches_and_after_a_change_of_weights_goes_back(case, tmp_path):
    theirs, generator = written(case, tmp_path / "in"), decodax.load(tmp_path / "in")
    assert_same_logits(generator.model, theirs, 1000 if case == "llama3" else 40)
    assert_same_tokens(generator, theirs, num_beams=3, max_new_tokens=10)
    generator.model = tiny.randomized(generator.model)
    generator.save(tmp_path / "out")
    assert_same_logits(generator.model, opened(tmp_path / "out"))


@pytest.mark.parametrize("name", families.CONFIGS)
def test_a_model_built_from_a_preset_opens_in_transformers(name, tmp_path):
    generator = decodax.Generator(tiny.model(families.CONFIGS[name]), tiny.tokenizer(closing=True))
    generator.save(tmp_path)
    assert_same_logits(generator.model, opened(tmp_path))


def test_a_users_tokenizer_opens_in_transformers(tmp_path):
    model, config = tiny.model(families.CONFIGS["gpt2"]), {"chat_template": "w3"}
    decodax.Generator(model, tiny.tokenizer(closing=True), tokenizer_config=config).save(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("w5 w9").input_ids == [5, 9, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_half_precision_checkpoints_match(dtype, tmp_path):
    theirs = written("qwen2", tmp_path, dtype, max_shard_size="5KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_same_logits(decodax.load(tmp_path).model, theirs)


def test_mistrals_layer_types_choose_which_layers_slide(tmp_path):
    written("mistral", tmp_path)
    path, kinds = tmp_path / "config.json", {"layer_types": ["full_attention", "sliding_attention"]}
    path.write_text(json.dumps(json.loads(path.read_text()) | kinds))
    assert_same_logits(decodax.load(tmp_path).model, opened(tmp_path))


def test_the_rope_fields_of_transformers_4_mean_the_same(tmp_path):
    theirs, path = written("llama3", tmp_path), tmp_path / "config.json"
    fields = json.loads(path.read_text())
    rope = fields.pop("rope_parameters")
    path.write_text(json.dumps(fields | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}))
    assert_same_logits(decodax.load(tmp_path).model, theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "min_new_tokens": 4},
        {"num_beams": 3, "repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "min_length": 7},
        {
            "num_beams": 3,
            "bad_words_ids": [[9], [5, 5], [4, 4, 4]],
            "suppress_tokens": [20, 21],
            "begin_suppress_tokens": list(range(10, 20)),
            "forced_bos_token_id": 6,
            "forced_eos_token_id": 2,
        },
        *(
            {"num_beams": 3, "num_return_sequences": 3, "early_stopping": mode, "length_penalty": 2.0}
            for mode in (True, False, "never")
        ),
    ],
)
def test_options_mean_what_they_do_in_transformers(options, tmp_path):
    theirs = written("gpt2-untied", tmp_path)
    assert_same_tokens(decodax.load(tmp_path), theirs, max_new_tokens=12, eos_token_id=[0, 1, 2, 3], **options)


@pytest.mark.parametrize("seed", range(12))
def test_filters_keep_the_tokens_that_transformers_keeps(seed):
    random = np.random.default_rng(seed)
    filters = {"temperature": random.uniform(0.8, 2), "top_k": int(random.integers(1, 200))}
    filters |= {"top_p": random.uniform(0.1, 1), "min_p": random.uniform(0, 0.9)}
    logits = random.uniform(size=300).astype(np.float32)
    scores = torch.tensor(logits[None])
    for kind, value in zip(("Temperature", "TopK", "TopP", "MinP"), filters.values(), strict=True):
        scores = getattr(transformers, f"{kind}LogitsWarper")(value)(None, scores)
    assert (drawing.counts(logits, **filters) > 0).tolist() == scores[0].isfinite().tolist()
