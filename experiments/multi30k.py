"""English to German captions, from scratch. `--data_dir` holds Multi30k's raw files."""

import dataclasses
import pathlib

import tokenizers
from experiment import Experiment, Task, read_multi30k

import decodax

START = "<s>"
EOS = "</s>"
_BLOCK = decodax.BlockConfig(feed_forward=decodax.FeedForwardConfig(hidden_dim=512, activation="relu"), dropout=0.15)
_STACK = {
    "vocab_size": 6000,
    "dim": 256,
    "num_layers": 3,
    "num_heads": 4,
    "embedding_scale": 16.0,
    "embedding_dropout": 0.15,
}


def train_tokenizer(texts: list[str], vocab_size: int) -> tokenizers.Tokenizer:
    """Byte-level BPE, so that no character is unknown."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    splitter = tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer = splitter(add_prefix_space=True)
    tokenizer.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.ByteLevel(), tokenizers.decoders.Strip(" ", 1)]
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[START, EOS], initial_alphabet=splitter.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(f"$A {EOS}", special_tokens=[(EOS, 1)])
    return tokenizer


@decodax.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Multi30k(Experiment):
    model: decodax.EncoderDecoderConfig

    def task(self, data_dir: pathlib.Path | None, encoding: str) -> Task:
        sets = read_multi30k(data_dir, encoding)
        sources, targets = sets["train"]
        tokenizer = train_tokenizer([*sources, *targets], self.model.decoder.vocab_size)
        defaults = {"eos_token_id": tokenizer.token_to_id(EOS)}
        generator = decodax.Generator(decodax.build(self.model, seed=self.seed), tokenizer, defaults=defaults)
        return Task(generator=generator, **sets)


CONFIG = Multi30k(
    model=decodax.EncoderDecoderConfig(
        encoder=decodax.EncoderConfig(**_STACK, block=_BLOCK),
        decoder=decodax.DecoderConfig(**_STACK, block=_BLOCK.override(cross_attention=decodax.AttentionConfig())),
    ),
    search=decodax.BeamSearch(num_beams=4, max_new_tokens=64),
    steps=2000,
    evaluate_every=250,
    rows=32,
    learning_rate=2e-3,
    warmup_steps=200,
    weight_decay=0.1,
)
