"""Trains a small encoder-decoder to reverse sequences, and evaluates it with beam search as it learns.

python experiments/reverse.py
"""

import dataclasses

import jax
import numpy as np
import optax
from flax import nnx

import decodax

START, EOS, FIRST_SYMBOL = 0, 1, 2
_STACK = {"vocab_size": 16, "dim": 64, "num_layers": 2, "num_heads": 4}
_POSITIONS = {"positions": decodax.LearnedPositions(), "max_positions": 16}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment(decodax.Config):
    model: decodax.EncoderDecoderConfig
    search: decodax.BeamSearch
    longest: int = 8
    batch_size: int = 32
    learning_rate: float = 2e-3
    steps: int = 600
    evaluate_every: int = 200


CONFIG = Experiment(
    model=decodax.EncoderDecoderConfig(
        encoder=decodax.EncoderConfig(**_STACK, **_POSITIONS),
        decoder=decodax.DecoderConfig(
            **_STACK, **_POSITIONS, block=decodax.BlockConfig(cross_attention=decodax.AttentionConfig())
        ),
        decoder_start_token_id=START,
    ),
    search=decodax.BeamSearch(num_beams=4, max_new_tokens=12, eos_token_id=EOS),
)


def examples(config: Experiment, random: np.random.Generator) -> list[list[int]]:
    lengths = random.integers(1, config.longest + 1, config.batch_size)
    return [random.integers(FIRST_SYMBOL, config.model.decoder.vocab_size, length).tolist() for length in lengths]


@nnx.jit
def train_step(
    model: decodax.EncoderDecoder, optimizer: nnx.Optimizer, source: jax.Array, target: jax.Array, lengths: jax.Array
) -> jax.Array:
    def loss(model: decodax.EncoderDecoder) -> jax.Array:
        logits = model(source, target[:, :-1], source_lengths=lengths, lengths=lengths + 1)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, target[:, 1:])
        return losses.mean(where=np.arange(losses.shape[1])[None] <= lengths[:, None])

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def run(config: Experiment) -> None:
    model, random = decodax.build(config.model), np.random.default_rng(0)
    schedule = optax.cosine_decay_schedule(config.learning_rate, config.steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    generator, tests = decodax.Generator(model), examples(config, np.random.default_rng(1))
    for step in range(1, config.steps + 1):
        rows = examples(config, random)
        source, lengths = decodax.pad_prefixes(rows, width=config.longest)
        target, _ = decodax.pad_prefixes([[START, *row[::-1], EOS] for row in rows], width=config.longest + 2)
        loss = train_step(model, optimizer, source, target, lengths)
        if step % config.evaluate_every == 0:
            results = generator.generate(tests, config.search)
            right = sum(ranked[0].tokens == [*row[::-1], EOS] for row, ranked in zip(tests, results, strict=True))
            print(f"step {step}: loss {loss:.3f}, {right} of {len(tests)} reversed exactly")


if __name__ == "__main__":
    run(CONFIG)
