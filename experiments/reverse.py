"""Reverses sequences of symbols. It needs no data and no download."""

import dataclasses
import pathlib

import numpy as np
from experiment import Experiment, Pairs, Task

import decodax

EOS = 1
FIRST_SYMBOL = 2
_STACK = {
    "vocab_size": 24,
    "dim": 64,
    "num_layers": 2,
    "num_heads": 4,
    "positions": decodax.LearnedPositions(),
    "max_positions": 16,
}


@decodax.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Reverse(Experiment):
    model: decodax.EncoderDecoderConfig
    longest: int = 12
    train_size: int = 50_000
    test_size: int = 200

    def task(self, data_dir: pathlib.Path | None, encoding: str) -> Task:
        if data_dir is not None:
            raise ValueError("this experiment makes its own data; leave out --data_dir")
        random = np.random.default_rng(self.seed)

        def pairs(count: int) -> Pairs:
            lengths = random.integers(4, self.longest + 1, count)
            rows = [random.integers(FIRST_SYMBOL, self.model.decoder.vocab_size, size).tolist() for size in lengths]
            sources = [[*row, EOS] for row in rows]
            targets = [[*reversed(row), EOS] for row in rows]
            return sources, targets

        generator = decodax.Generator(decodax.build(self.model, seed=self.seed), defaults={"eos_token_id": EOS})
        return Task(
            generator=generator,
            train=pairs(self.train_size),
            validation=pairs(self.test_size),
            test=pairs(self.test_size),
        )


CONFIG = Reverse(
    model=decodax.EncoderDecoderConfig(
        encoder=decodax.EncoderConfig(**_STACK),
        decoder=decodax.DecoderConfig(**_STACK, block=decodax.BlockConfig(cross_attention=decodax.AttentionConfig())),
    ),
    search=decodax.BeamSearch(num_beams=4, max_new_tokens=16),
    metrics=("bleu", "exact_match"),
    steps=1000,
    evaluate_every=200,
    rows=16,
    width=32,
    learning_rate=3e-3,
    warmup_steps=50,
)
