"""Whisper."""

from typing import Any

from ..configs import presets, speech
from .bart import SHARED_FIELDS, stack_tensors
from .family import Family


def _preprocessor(config: Any) -> dict[str, Any]:
    seconds = config.encoder.max_frames * speech.FRAME_STEP / speech.SAMPLE_RATE
    return {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": config.encoder.num_mel_bins,
        "sampling_rate": speech.SAMPLE_RATE,
        "hop_length": speech.FRAME_STEP,
        "n_fft": speech.FRAME_LENGTH,
        "chunk_length": int(seconds) if seconds.is_integer() else seconds,
    }


WHISPER = Family(
    model_type="whisper",
    architecture="WhisperForConditionalGeneration",
    preset=presets.WHISPER,
    fields={
        **SHARED_FIELDS,
        "vocab_size": ("decoder.vocab_size",),
        "num_mel_bins": ("encoder.num_mel_bins",),
        "max_source_positions": ("encoder.max_positions",),
        "max_target_positions": ("decoder.max_positions",),
        "tie_word_embeddings": ("decoder.tie_embeddings",),
    },
    read_rest=lambda fields: {},
    write_rest=lambda config: {},
    tensors={
        "encoder.first_convolution": "model.encoder.conv1",
        "encoder.second_convolution": "model.encoder.conv2",
        "encoder.final_norm": "model.encoder.layer_norm",
        "decoder.embedding": "model.decoder.embed_tokens.weight",
        "decoder.head": "proj_out.weight",
        "decoder.final_norm": "model.decoder.layer_norm",
        **stack_tensors("encoder"),
        **stack_tensors("decoder"),
    },
    base="model.",
    # A key's bias adds the same to all of a query's logits, which the softmax undoes.
    absent=r".*\.k_proj\.bias",
    token_ids={"bos_token_id": 50256, "pad_token_id": 50256, "eos_token_id": 50256},
    preprocessor=_preprocessor,
)
