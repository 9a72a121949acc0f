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
@jax.default_matmul_precision("float32")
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


SENTENCES = ["the cat sat on the mat", "the cats said that it isn't 2027 .", "Das Haus ist wunderbar."]


@functools.cache
def pieces():
    """transformers' Llama tokenizer, over a few pieces and byte fallback."""
    import transformers

    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "c"), ("▁c", "a"), ("▁ca", "t"), ("▁", "s"), ("a", "t")]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thecas", *map("".join, merges)]
    return transformers.LlamaTokenizer({name: index for index, name in enumerate(names)}, merges, add_bos_token=True)


@functools.cache
def metaspace():
    """transformers' T5 tokenizer, which cleans up spaces, over a few words and letters."""
    import transformers

    words = sorted({f"▁{word}" for text in SENTENCES for word in text.split()})
    letters = sorted({*"".join(SENTENCES).replace(" ", "▁"), *"JNv!"})
    vocabulary = [(name, -1.0) for name in ("<pad>", "</s>", "<unk>", *words, *letters)]
    return transformers.T5Tokenizer(vocabulary, extra_ids=2, clean_up_tokenization_spaces=True, model_max_length=12)


@functools.cache
def byte_level():
    """transformers' GPT-2 tokenizer, with a few merges."""
    import transformers

    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("Ġ", "c"), ("Ġc", "a"), ("Ġca", "t"), ("Ġ", "s"), ("t", "he")]
    names = ["<|endoftext|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    return transformers.GPT2Tokenizer({name: index for index, name in enumerate(names)}, merges)


WIDE_DECODER = DECODER.override(vocab_size=288, num_layers=1)
WIDE_SEQ2SEQ = SEQ2SEQ.override({"encoder.vocab_size": 288, "encoder.num_layers": 1, "decoder.vocab_size": 288})


def _follow_script(scores, context):
    wanted = jax.numpy.take_along_axis(context.settings.bias_token_ids, context.step[:, None], axis=1, mode="clip")
    return scores + 1000 * (np.arange(scores.shape[1])[None] == wanted)


_SCRIPT = decodax.stateless(_follow_script)


def forcing(tokens):
    """Options under which any model generates these tokens. They travel as biases of 0, so one program serves all."""
    return {"max_new_tokens": len(tokens), "logit_bias": [(token, 0.0) for token in tokens], "processors": [_SCRIPT]}
