"""Small random models and a tokenizer for them."""

import functools

import jax
import numpy as np
import scripted
import tokenizers
from flax import nnx

import decodax

SIZES = {"vocab_size": 32, "dim": 16, "num_layers": 2, "num_heads": 4}
DECODER = decodax.DecoderConfig(**SIZES, tie_embeddings=False).override({"block.attention.num_kv_heads": 2})
CROSS = DECODER.override({"block.cross_attention": decodax.AttentionConfig(num_kv_heads=2)})
RELATIVE = decodax.RelativePositions(num_buckets=4, max_distance=3)
SEQ2SEQ = decodax.EncoderDecoderConfig(
    encoder=decodax.EncoderConfig(**SIZES, positions=RELATIVE), decoder=CROSS.override(positions=RELATIVE)
)


def randomized(module, seed=0):
    """Biases start at 0 and norm scales at 1, which would hide mistakes in their use."""
    random = np.random.default_rng(seed)
    return jax.tree.map(
        lambda x: jax.device_put((np.asarray(x) + 0.1 * random.normal(size=x.shape)).astype(x.dtype)), module
    )


@functools.cache
def model(config=DECODER, dtype="float32"):
    return randomized(decodax.build(config, dtype=dtype))


def layer(config, **changes):
    site = {"dim": 16, "num_heads": 4, "default_mask": decodax.Causal(), "rngs": nnx.Rngs(0), "dtype": "float32"}
    return randomized(decodax.build_layer(config, decodax.LayerSite(**site | changes)))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def ids(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 32, shape).astype(np.int32)


@jax.jit
def full_pass(module, *arguments, **options):
    return module(*arguments, **options)


def search(module, prefixes, config, *, width=None, max_sequence_length=64, key=None, **options):
    prefix, lengths = decodax.pad_prefixes(prefixes, width=width)
    cache = module.prefill_states(prefix, lengths=lengths - 1, max_sequence_length=max_sequence_length, **options)
    run = scripted.strategy(config, key)
    return jax.device_get(run(decodax.make_tokens_to_scores(module), cache, prefix, lengths=lengths))


def assert_rescored(hyps, prefixes, logits_of):
    """Each token's log-prob is that of a teacher-forced pass, `logits_of(padded ids)`."""
    for rank in range(hyps.tokens.shape[1]):
        tails = [list(hyps.tokens[row, rank, : hyps.lengths[row, rank]]) for row in range(len(prefixes))]
        rows = [list(prefix) + tail for prefix, tail in zip(prefixes, tails, strict=True)]
        padded, _ = decodax.pad_prefixes(rows, width=max(map(len, prefixes)) + hyps.tokens.shape[2])
        log_probs = np.asarray(jax.nn.log_softmax(logits_of(padded[:, :-1])))
        for row, (prefix, tail) in enumerate(zip(prefixes, tails, strict=True)):
            assert tail
            expected = log_probs[row, len(prefix) - 1 + np.arange(len(tail)), tail]
            np.testing.assert_allclose(hyps.token_log_probs[row, rank, : len(tail)], expected, atol=2e-5)


@functools.cache
def byte_tokenizer(*merged):
    """Each byte is a token, and so is each of `merged`, from id 256 on."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [*alphabet, *(splitter.pre_tokenize_str(text)[0][0] for text in merged)]
    made = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    made.pre_tokenizer, made.decoder = splitter, tokenizers.decoders.ByteLevel()
    return made


def tokenizer(closing=False):
    """Ids 0 to 2 are special, and the words w3 to w31 are their own ids."""
    words = ["<pad>", "</s>", "<unk>", *(f"w{index}" for index in range(3, 32))]
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made.add_special_tokens(words[:3])
    if closing:
        made.post_processor = tokenizers.processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return made
