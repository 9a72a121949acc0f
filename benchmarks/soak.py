"""Varied calls to one generator in one process: how often they compile, and whether memory stays level.

python benchmarks/soak.py --calls 2000
"""

import argparse
import random
import time
from typing import Any

import jax
import psutil
import tokenizers

import decodax

WORDS = 500
LIMITS = (8, 16, 32, 64, 100)
STRATEGIES = ({}, {"num_beams": 4}, {"do_sample": True, "top_p": 0.9})
WARM_UP_CALLS = 50


def small_generator() -> decodax.Generator:
    config = decodax.DecoderConfig(vocab_size=WORDS, dim=64, num_layers=2, num_heads=4)
    words = {f"w{index}": index for index in range(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    return decodax.Generator(decodax.build(config), tokenizer, defaults={"eos_token_id": 1})


def varied_call(rng: random.Random) -> tuple[list[list[int]], dict[str, Any]]:
    longest = rng.randint(1, 450)
    inputs = [rng.choices(range(2, WORDS), k=rng.randint(1, longest)) for _ in range(rng.randint(1, 20))]
    stop_strings = [f"w{rng.randrange(100, WORDS)}" for _ in range(rng.randint(1, 3))]
    return inputs, rng.choice(STRATEGIES) | {"max_new_tokens": rng.choice(LIMITS), "stop_strings": stop_strings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--model", help="a checkpoint, in place of a small random model")
    arguments = parser.parse_args()
    generator = decodax.load(arguments.model) if arguments.model else small_generator()
    events = set()
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.add(event))
    rng = random.Random(0)
    compiling = 0
    start = time.perf_counter()
    print(f"| calls | that compiled, after the first {WARM_UP_CALLS} | resident GB | seconds |\n|---|---|---|---|")
    for call in range(1, arguments.calls + 1):
        inputs, options = varied_call(rng)
        events.clear()
        generator.generate(inputs, progress=False, **options)
        compiling += call > WARM_UP_CALLS and "/jax/core/compile/backend_compile_duration" in events
        if call % max(1, arguments.calls // 10) == 0:
            resident = psutil.Process().memory_info().rss / 1e9
            print(f"| {call} | {compiling} | {resident:.2f} | {time.perf_counter() - start:.0f} |", flush=True)


if __name__ == "__main__":
    main()
