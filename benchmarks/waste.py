"""What a long neighbour, a generous limit and a long conversation cost, each beside the same work without it.

python benchmarks/waste.py
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
from workloads import SMOL

import decodax


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def compare(name: str, run: Callable[[], object], baseline: Callable[[], object], rounds: int) -> None:
    """Prints the median ratio of their times, after a round that compiles."""
    _, *ratios = (seconds(run) / seconds(baseline) for _ in range(rounds + 1))
    print(f"| {name} | {statistics.median(ratios):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    generator = decodax.load(arguments.model)
    random = np.random.default_rng(0)

    def prompt(length: int) -> list[int]:
        return random.integers(100, 30000, length).tolist()

    def generate(inputs: list[list[int]], limit: int = 16) -> object:
        """16 tokens, and then EOS if the limit leaves room for it."""
        return generator.generate(inputs, max_new_tokens=limit, min_new_tokens=16, eos_token_id=2, logit_bias={2: 99})

    short = [prompt(16) for _ in range(31)]
    long = [prompt(1000)]
    compare(
        "31 short prompts and one of 1,000 tokens, over the two apart",
        lambda: generate(short + long),
        lambda: (generate(short), generate(long)),
        arguments.rounds,
    )
    few = short[:4]
    compare("A limit of 8,000, over 64", lambda: generate(few, 8000), lambda: generate(few, 64), arguments.rounds)
    chat = prompt(600)

    def next_turn() -> None:
        chat.extend(prompt(40))
        generate([chat])

    compare("40 more tokens after 600, over 40 alone", next_turn, lambda: generate([prompt(40)]), arguments.rounds)


if __name__ == "__main__":
    main()
