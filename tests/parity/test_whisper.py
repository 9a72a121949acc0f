"""Whisper against transformers. benchmarks/transcripts.py compares the real checkpoints on real speech."""

import numpy as np
import pytest
import speech
import tiny
import torch
import transformers

import decodax

SMALL = {
    "vocab_size": 131,
    "d_model": 16,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
    "max_source_positions": 100,
    "max_target_positions": 48,
    "decoder_start_token_id": speech.START,
    "begin_suppress_tokens": [3, speech.EOS],
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], speech.EOS),
}
VARIANTS = {
    "multilingual": {},
    "english": {},
    "large-v3": {"num_mel_bins": 128},
    "turbo or distilled": {"num_mel_bins": 128, "encoder_layers": 3, "decoder_layers": 1},
    "untied": {"tie_word_embeddings": False, "scale_embedding": True},
}


def written(variant, folder):
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**SMALL | VARIANTS[variant]))
    for name, tensor in model.state_dict().items():
        tensor.normal_(float(tensor.ndim == 1 and name.endswith("weight")), 0.25)
    markers = {"no_timestamps_token_id": speech.NO_TIMESTAMPS, "prev_sot_token_id": speech.PREVIOUS}
    markers |= {"is_multilingual": variant != "english", "max_initial_timestamp_index": 20}
    if variant != "english":
        markers["lang_to_id"] = {"<|en|>": speech.EN, "<|de|>": speech.DE}
        markers["task_to_id"] = {"transcribe": speech.TRANSCRIBE, "translate": speech.TRANSLATE}
    ids = {name: value for name, value in SMALL.items() if "token" in name}
    model.generation_config = transformers.GenerationConfig(**ids | speech.DEFAULTS | markers)
    model.save_pretrained(folder)
    return opened(folder)


def opened(folder):
    model, report = transformers.WhisperForConditionalGeneration.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.eval()


def assert_same_logits(ours, theirs):
    frames, ids = tiny.normal(1, 200, theirs.config.num_mel_bins), tiny.ids(1, 9)
    expected = theirs(torch.tensor(frames).mT, decoder_input_ids=torch.tensor(ids).long()).logits.detach()
    np.testing.assert_allclose(tiny.full_pass(ours, frames, ids), expected, atol=1e-4)


def assert_same_tokens(generator, theirs, extractor, timestamps, prompt=None, prompt_ids=None, **options):
    samples = speech.babble(1.7)
    [found] = generator.transcribe(samples, timestamps=timestamps, prompt=prompt, **speech.UNCHECKED, **options)
    features = extractor(samples, sampling_rate=speech.RATE, return_tensors="pt").input_features
    options |= {"return_timestamps": timestamps, "prompt_ids": prompt_ids, "force_unique_generate_call": True}
    [expected] = theirs.generate(features, **options).tolist()
    tokens = found.windows[0].results[0].tokens
    assert len(tokens) > 1 and expected[-len(tokens) :] == tokens
    return expected[: -len(tokens)], found


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_matches_and_after_a_change_of_weights_goes_back(variant, tmp_path):
    theirs, generator = written(variant, tmp_path / "in"), decodax.load(tmp_path / "in")
    generator.tokenizer = speech.tokenizer()
    assert_same_logits(generator.model, theirs)
    generator.model = tiny.randomized(generator.model)
    generator.save(tmp_path / "out")
    theirs = opened(tmp_path / "out")
    assert_same_logits(generator.model, theirs)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(tmp_path / "out")
    options = {} if variant == "english" else {"task": "translate"}
    options |= {"prompt": "w5 w6", "prompt_ids": torch.tensor([speech.PREVIOUS, 5, 6]), "num_beams": 5}
    prefix, found = assert_same_tokens(generator, theirs, extractor, timestamps=True, **options)
    language = [] if variant == "english" else [speech.MARKERS.index(found.language) + speech.EOS, speech.TRANSLATE]
    assert prefix == [speech.PREVIOUS, 5, 6, speech.START, *language]


@pytest.mark.parametrize(("num_beams", "timestamps"), [(1, False), (5, True)])
def test_whisper_tiny_gives_transformers_tokens(num_beams, timestamps):
    name = "openai/whisper-tiny"
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    options = {"num_beams": num_beams, "language": "en", "max_new_tokens": 12}
    prefix, _ = assert_same_tokens(decodax.load(name), opened(name), extractor, timestamps, **options)
    assert prefix == [50258, 50259, 50359, 50363][: 4 - timestamps]
