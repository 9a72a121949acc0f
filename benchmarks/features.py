"""What each feature adds to a search on a real model, taking turns with the plain search.

python benchmarks/features.py --articles articles.jsonl
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
from workloads import WORKLOADS

import decodax


def compare(runs: dict[str, Callable[[], object]], rounds: int) -> None:
    """Each run's time against the first's."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    for name, own in times.items():
        ratio = statistics.median(np.divide(own, next(iter(times.values())))[1:])
        print(f"| {name} | {statistics.median(own[1:]):.2f} | {ratio:.2f} | {own[0]:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--articles", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("| search | warm s | × the first | first call s |\n" + "|---" * 4 + "|")

    def searches(name: str, length: int, variants: dict[str, dict]) -> None:
        """The prompts are cut short, so that the time is the steps'."""
        workload = WORKLOADS[name]
        rows, generator = (
            [row[:length] for row in workload.inputs(None, arguments.articles, 0)],
            decodax.load(workload.model),
        )
        runs = {k: lambda v=v: generator.generate(rows, **workload.options | v) for k, v in variants.items()}
        compare(runs, arguments.rounds)

    short = {"min_new_tokens": 32, "max_new_tokens": 32}
    choices = decodax.Choices(np.random.default_rng(0).integers(0, 50000, (100_000, 32)))
    # No output can complete it, so every search takes all its steps.
    schema = decodax.JsonSchema({"type": "array", "items": {"type": "string"}, "minItems": 40})
    beams = short | {"do_sample": False, "num_beams": 8, "top_p": None}
    variants = {
        "32 samples, top-p": short,
        "with metrics": short | {"output_metrics": True},
        "with a regex": short | {"constraint": decodax.Regex(r"[A-Za-z ,.]+")},
        "with a schema": short | {"constraint": schema},
        "with 100,000 choices": short | {"constraint": choices},
    }
    searches("best-of-n", 8, variants)
    searches(
        "best-of-n",
        8,
        {
            "32 beams": beams,
            "with phrases": beams | {"constraint": decodax.Phrases(["river", "New York"])},
            "with a schema": beams | {"constraint": schema},
        },
    )
    searches("greedy-one", 8, {"one greedy row": short, "with a schema": short | {"constraint": schema}})
    searches("wide", 512, {f"{beams} beams, 8 steps": {"num_beams": beams} for beams in (16, 256)})


if __name__ == "__main__":
    main()
