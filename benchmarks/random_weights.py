"""Saves a workload's architecture with random weights, for machines with no network: NAME FOLDER."""

import sys

from workloads import BART, GPT2, LLAMA_1B, SMOL, T5

import decodax
from decodax.configs import presets


def _llama(vocab_size: int, dim: int, layers: int, heads: int, kv_heads: int, hidden: int) -> decodax.DecoderConfig:
    block = {"block.attention.num_kv_heads": kv_heads, "block.feed_forward.hidden_dim": hidden}
    return presets.LLAMA.override(block, vocab_size=vocab_size, dim=dim, num_layers=layers, num_heads=heads)


CONFIGS = {
    T5: presets.T5,
    BART: presets.BART,
    GPT2: presets.GPT2,
    SMOL: _llama(49152, 576, 30, 9, 3, 1536).override(tie_embeddings=True),
    LLAMA_1B: _llama(32000, 2048, 20, 32, 4, 5632),
}
DEFAULTS = {"eos_token_id": 1, "pad_token_id": 1}

if __name__ == "__main__":
    model = decodax.build(CONFIGS[sys.argv[1]])
    decodax.Generator(model, defaults=DEFAULTS).save(sys.argv[2])
