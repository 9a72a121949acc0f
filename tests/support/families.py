"""Each family's preset, made small."""

import tiny

from decodax import Causal, SlidingWindow
from decodax.configs import presets

_SMALL = {**tiny.SIZES, "block.feed_forward.hidden_dim": 24}
_GROUPED = {**_SMALL, "block.attention.num_kv_heads": 2, "block.attention.head_dim": 8}
_BOTH = {f"{stack}.{path}": value for stack in ("encoder", "decoder") for path, value in _SMALL.items()}

CONFIGS = {
    "t5": presets.T5.override(_BOTH | {"decoder.output_scale": 0.25}),
    "bart": presets.BART.override(_BOTH),
    "gpt2": presets.GPT2.override(_SMALL),
    "llama": presets.LLAMA.override(_GROUPED),
    "mistral": presets.MISTRAL.override(_GROUPED | {"block.attention.mask.size": 3}),
    "qwen2": presets.QWEN2.override(_GROUPED),
    "qwen3": presets.QWEN3.override(_GROUPED, num_layers=3, layer_masks=[SlidingWindow(size=3), Causal()]),
}
WHISPER = presets.WHISPER.override(
    {path: value for path, value in _BOTH.items() if not path.endswith("vocab_size")}
    | {"encoder.num_mel_bins": 8, "encoder.max_positions": 100, "decoder.max_positions": 48, "decoder.vocab_size": 131},
    decoder_start_token_id=21,
)


def logits(model):
    ids = tiny.ids(1, 9)
    return tiny.full_pass(model, *[ids] * (1 + hasattr(model, "encoder")))
