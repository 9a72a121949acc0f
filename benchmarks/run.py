"""Times decodax, CTranslate2 and transformers on the same token ids, each in its own process, taking turns.

python benchmarks/run.py translate translate-one --sentences newstest2013.en
"""

import argparse
import itertools
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from workloads import WORKLOADS, Workload

ENGINES = str(pathlib.Path(__file__).with_name("engines.py"))


class Worker:
    """An engine's process. Its first run is the cold one: imports, loading and compiling count."""

    def __init__(self, python: str, job: dict[str, Any]) -> None:
        self.name, self.setting = job["engine"], job["setting"]
        start = time.perf_counter()
        environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "TRANSFORMERS_VERBOSITY": "error"}
        # The engines share one GPU, where JAX would otherwise multiply float32 with fewer bits.
        environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_DEFAULT_MATMUL_PRECISION": "float32"}
        self.process = subprocess.Popen(
            [python, ENGINES], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )
        print(json.dumps(job), file=self.process.stdin, flush=True)
        self.last = self._ask()
        self.cold = time.perf_counter() - start
        self.times: list[float] = []

    def _ask(self) -> dict[str, Any]:
        assert self.process.stdout is not None
        print(file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise SystemExit(f"the {self.name} process failed")
        return json.loads(answer)

    def run(self) -> None:
        self.last = self._ask()
        self.times.append(self.last["seconds"])

    def close(self) -> None:
        self.process.communicate()


def settings(engine: str, workload: Workload, mkl: bool) -> list[dict[str, Any]]:
    """Every setting worth trying; the fastest is the one compared."""
    if engine != "ctranslate2":
        return [{} if engine == "decodax" else {"batch_size": 32, "compiled": engine.endswith("compiled")}]
    alone = workload.one_call_each or workload.count == 1
    grid = itertools.product([1] if alone else [1, 2], [64], [False, True][: 1 + mkl])
    return [
        {"streams": streams, "batch_size": size, "mkl": forced, "shared": workload.shared}
        for streams, size, forced in grid
    ]


def fastest(python: str, job: dict[str, Any], candidates: list[dict[str, Any]]) -> Worker:
    best = None
    for setting in candidates:
        worker = Worker(python, job | {"setting": setting})
        print(f"  {worker.name} {setting}: first run {worker.last['seconds']:.2f} s", file=sys.stderr)
        if best is None or worker.last["seconds"] < best.last["seconds"]:
            best, worker = worker, best
        if worker is not None:
            worker.close()
    assert best is not None
    return best


def measure(name: str, arguments: argparse.Namespace, scratch: str) -> None:
    workload, model = WORKLOADS[name], WORKLOADS[name].model
    if arguments.random_weights:
        script, inputs = pathlib.Path(__file__).with_name("random_weights.py"), workload.random_inputs()
        subprocess.run([sys.executable, script, model, scratch], check=True)
        model = scratch
    else:
        inputs = workload.inputs(arguments.sentences, arguments.articles, arguments.skip)
    job = {"model": model, "options": workload.options, "inputs": inputs, "one_call_each": workload.one_call_each}
    job["dtype"] = arguments.dtype or workload.dtype
    if "ctranslate2" in arguments.engines:
        subprocess.run([arguments.peer_python, ENGINES, workload.model], check=True)
    workers = []
    for engine in arguments.engines:
        python = sys.executable if engine == "decodax" else arguments.peer_python
        workers.append(fastest(python, job | {"engine": engine}, settings(engine, workload, arguments.try_mkl)))
    for turn, worker in itertools.product(range(arguments.rounds), workers):
        if worker.name != "transformers" or arguments.random_weights:
            worker.run()
        elif not turn:
            # On the CPU it is the slowest by far and compiles nothing, so its first run serves.
            worker.times.append(worker.last["seconds"])
    first = workers[0]
    for worker in workers:
        worker.close()
        ratio = statistics.median(theirs / ours for theirs, ours in zip(worker.times, first.times, strict=False))
        # Samples can agree only in their lengths.
        compared, outputs = len if workload.options.get("do_sample") else list, worker.last["outputs"]
        equal = sum(compared(a) == compared(b) for a, b in zip(outputs, first.last["outputs"], strict=True))
        plain = job["dtype"] == "float32" and "prompt_lookup_num_tokens" not in workload.options
        floor = plain and arguments.ceilings and workload.floor(inputs, outputs, *arguments.ceilings)
        share = f"{floor / statistics.median(worker.times):.0%}" if floor else ""
        print(
            f"| {name} | {worker.name} | {statistics.median(worker.times):.2f} | {ratio:.2f} | {equal}/{len(outputs)} "
            f"| {worker.cold:.1f} | {worker.last['peak_bytes'] / 1e9:.1f} | {share} | {worker.setting or ''} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--sentences", help="English sentences, one a line")
    parser.add_argument("--articles", help="long English texts: JSON lines with the field `text`")
    parser.add_argument("--skip", type=float, default=0, help="the share of each file to leave out at its start")
    parser.add_argument("--engines", nargs="+", default=["decodax", "ctranslate2", "transformers"])
    parser.add_argument("--random_weights", action="store_true", help="needs no network or texts; not for CTranslate2")
    parser.add_argument("--dtype", help="in place of each workload's own")
    parser.add_argument("--ceilings", type=float, nargs=2, metavar=("GFLOPS", "GBPS"), help="of this machine")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--try_mkl", action="store_true", help="also try CTranslate2 with MKL forced on")
    parser.add_argument("--peer_python", default=sys.executable, help="a Python with ctranslate2 and transformers")
    arguments = parser.parse_args()
    if arguments.random_weights and "ctranslate2" in arguments.engines:
        parser.error("--random_weights needs --engines decodax transformers transformers-compiled")
    print(
        f"| workload | engine | warm s | × {arguments.engines[0]}'s time | equal | cold s | peak GB | limit | setting |"
    )
    print("|---" * 9 + "|", flush=True)
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, arguments, scratch)


if __name__ == "__main__":
    main()
