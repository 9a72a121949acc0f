"""Times each interface on few and many inputs, short and long. The model is small, so our own overhead shows.

python benchmarks/surface.py
"""

import functools
import pathlib
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import jax
import numpy as np
import tokenizers

import decodax

VOCAB, ROWS_A_CALL = 1000, 100
CONFIG = decodax.DecoderConfig(vocab_size=VOCAB, dim=64, num_layers=2, num_heads=4)
# Inputs, and the tokens in each input and output.
SIZES = [(1, 16), (1, 160), (3000, 16), (3000, 160)]


@functools.partial(jax.jit, static_argnames="steps")
def search_own_cache(table: jax.Array, prefix: jax.Array, steps: int) -> jax.Array:
    def step(ids: jax.Array, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = 0.5 * state + table[ids[:, 0]]
        return state @ table.T, state

    config = decodax.BeamSearch(max_new_tokens=steps)
    return decodax.beam_search(step, table[prefix[:, :-1]].sum(axis=1), prefix, config=config).tokens


def no_state(table: jax.Array, encoded: None, max_length: int) -> jax.Array:
    return jax.numpy.zeros_like(table[0])


def recur(table: jax.Array, encoded: None, token: jax.Array, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    state = 0.5 * state + table[token]
    return table @ state, state


def interfaces(folder: pathlib.Path, count: int, length: int) -> dict[str, Callable[[], object]]:
    generator, ids = decodax.load(folder), np.random.default_rng(0).integers(0, VOCAB, (count, length), np.int32)
    model, texts = generator.model, [" ".join(map(str, row)) for row in ids]
    (folder / "in.txt").write_text("\n".join(texts))
    batches, gradient = np.split(ids, max(1, count // ROWS_A_CALL)), jax.jit(jax.grad(decodax.teacher_forced_loss))
    evaluate, evaluate_own, evaluate_both = (
        decodax.Evaluator(generator.tokenizer, texts, texts, num_beams=4, max_new_tokens=length) for _ in range(3)
    )
    recurrent = decodax.StepModel(params=model.embedding[...], init=no_state, step=recur, vocab_size=VOCAB)
    command = [
        sys.executable,
        "-m",
        "decodax",
        "generate",
        folder,
        f"--input={folder}/in.txt",
        f"--max_new_tokens={length}",
    ]

    def sample(prefix: np.ndarray) -> jax.Array:
        cache = model.prefill_states(prefix[:, :-1], max_sequence_length=2 * length, prompt_capacity=length)
        config, step = decodax.Sampling(top_p=0.9, max_new_tokens=length), decodax.make_tokens_to_scores(model)
        return decodax.sample(step, cache, prefix, config=config, key=jax.random.key(0)).tokens

    runs = {
        "`decodax.load`": lambda: decodax.load(folder).model,
        "`beam_search`, own cache": lambda: [search_own_cache(model.embedding[...], one, length) for one in batches],
        "`sample`": lambda: [sample(one) for one in batches],
        "`Generator.score`": lambda: generator.score(texts, texts),
        "`Evaluator`, 4 beams": lambda: evaluate(model),
        "The same, a recurrent `StepModel`": lambda: evaluate_own(recurrent),
        "The same, an `Ensemble` of both": lambda: evaluate_both(decodax.Ensemble([model, recurrent])),
        "Loss and gradient": lambda: [gradient(model, one) for one in batches],
        "`decodax generate`": lambda: subprocess.run(command, check=True, capture_output=True),
    }
    return runs | (
        {"`Generator.stream`": lambda: list(generator.stream(texts, max_new_tokens=length))} if count == 1 else {}
    )


def main() -> None:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(token): token for token in range(VOCAB)}, "0"))
    tokenizer.pre_tokenizer, cells = tokenizers.pre_tokenizers.WhitespaceSplit(), {}
    with tempfile.TemporaryDirectory() as folder:
        decodax.Generator(decodax.build(CONFIG), tokenizer).save(folder)
        for size in SIZES:
            for name, run in interfaces(pathlib.Path(folder), *size).items():
                marks = [time.perf_counter()] + [
                    (jax.block_until_ready(run()), time.perf_counter())[1] for _ in range(2)
                ]
                cells.setdefault(name, []).append("{1:.3f} ({0:.1f})".format(*np.diff(marks)))
                print(size, name, cells[name][-1], file=sys.stderr)
            cells.setdefault("Peak GB so far", []).append(
                f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f}"
            )
    print("| Second call (first call), s |" + "".join(f" {count} × {length} |" for count, length in SIZES))
    print("|---" * 5 + "|", *(f"| {name} | {' | '.join(row)} |" for name, row in cells.items()), sep="\n")


if __name__ == "__main__":
    main()
