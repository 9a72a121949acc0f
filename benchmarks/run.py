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
import threading
import time
from typing import Any

from workloads import WHISPER, WORKLOADS, Workload

ENGINES = str(pathlib.Path(__file__).with_name("engines.py"))
HEADER = (
    "| workload | engine | warm s | × the first's time | equal | cold s | peak GB | limit | setting |\n"
    + "|---" * 9
    + "|"
)


class Worker:
    """An engine's process. Its first run is the cold one: imports, loading and compiling count.

    Args:
        patience: The seconds after which a first run is given up.
    """

    def __init__(self, python: str, job: dict[str, Any], patience: float = 3600) -> None:
        self.job = job
        self.name = job["engine"]
        self.setting = job["setting"]
        start = time.perf_counter()
        environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "TRANSFORMERS_VERBOSITY": "error"}
        # The engines share one GPU.
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        self.process = subprocess.Popen(
            [python, ENGINES], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )
        print(json.dumps(job), file=self.process.stdin, flush=True)
        timer = threading.Timer(patience, self.process.kill)
        timer.start()
        try:
            self.last = self._ask()
        finally:
            timer.cancel()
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


def settings(engine: str, workload: Workload, mkl: bool = False) -> list[dict[str, Any]]:
    """Every setting worth trying; the fastest is the one compared."""
    if engine == "faster-whisper":
        # For one long recording, its batches would need a detector of speech, and forgo the earlier text.
        grid = [(1, False)] if workload.joined else [(1, False), (2, False), (1, True)]
        return [{"streams": streams, "batched": batched} for streams, batched in grid]
    if engine != "ctranslate2":
        return [{} if engine.startswith("decodax") else {"compiled": engine.endswith("compiled")}]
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


def job_of(name: str, dtype: str | None, random_weights: str | None = None, inputs: Any = None) -> dict[str, Any]:
    """What every engine is to do: on `inputs`, or on random ids, with weights that it writes to `random_weights`."""
    workload = WORKLOADS[name]
    if random_weights:
        script = pathlib.Path(__file__).with_name("random_weights.py")
        subprocess.run([sys.executable, script, workload.model, random_weights], check=True)
    return {
        "model": random_weights or workload.model,
        "options": workload.options,
        "inputs": workload.random_inputs() if random_weights else inputs,
        "one_call_each": workload.one_call_each,
        "dtype": dtype or workload.dtype,
    }


def rows_of(name: str, workers: list[Worker], rounds: int, ceilings: Any = None) -> list[str]:
    """Times the workers in turn and closes them. Gives a row of the table for each."""
    workload = WORKLOADS[name]
    for _, worker in itertools.product(range(rounds), workers):
        worker.run()
    first = workers[0]
    # Samples can agree only in their lengths.
    compared = len if workload.options.get("do_sample") else list
    is_plain = first.job["dtype"] == "float32" and "prompt_lookup_num_tokens" not in workload.options
    is_plain &= workload.model != WHISPER
    rows = []
    for worker in workers:
        worker.close()
        seconds = statistics.median(worker.times)
        ratio = statistics.median(theirs / ours for theirs, ours in zip(worker.times, first.times, strict=True))
        outputs = worker.last["outputs"]
        equal = sum(compared(a) == compared(b) for a, b in zip(outputs, first.last["outputs"], strict=True))
        floor = is_plain and ceilings and workload.floor(first.job["inputs"], outputs, *ceilings)
        share = f"{floor / seconds:.0%}" if floor else ""
        rows.append(
            f"| {name} | {worker.name} | {seconds:.3f} | {ratio:.2f} | {equal}/{len(outputs)} "
            f"| {worker.cold:.1f} | {worker.last['peak_bytes'] / 1e9:.1f} | {share} | {worker.setting or ''} |"
        )
    return rows


def measure(name: str, arguments: argparse.Namespace, scratch: str) -> list[str]:
    workload = WORKLOADS[name]
    engines = arguments.engines
    if arguments.random_weights:
        job = job_of(name, arguments.dtype, scratch)
    elif workload.model == WHISPER:
        job = job_of(name, arguments.dtype, inputs=workload.recordings(arguments.clips, scratch))
        engines = ["faster-whisper" if engine == "ctranslate2" else engine for engine in engines]
    else:
        job = job_of(
            name, arguments.dtype, inputs=workload.inputs(arguments.sentences, arguments.articles, arguments.skip)
        )
    if "ctranslate2" in arguments.engines:
        subprocess.run([arguments.peer_python, ENGINES, workload.model], check=True)
    workers = []
    for engine in engines:
        python = sys.executable if engine.startswith("decodax") else arguments.peer_python
        workers.append(fastest(python, job | {"engine": engine}, settings(engine, workload, arguments.try_mkl)))
    return rows_of(name, workers, arguments.rounds, arguments.ceilings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--sentences", help="English sentences, one a line")
    parser.add_argument("--articles", help="long English texts: JSON lines with the field `text`")
    parser.add_argument("--clips", help="a folder of English speech, in FLAC files of up to 30 s")
    parser.add_argument("--skip", type=float, default=0, help="the share of each file to leave out at its start")
    parser.add_argument("--engines", nargs="+", default=["decodax", "ctranslate2"])
    parser.add_argument("--random_weights", action="store_true", help="needs no network or texts; not for CTranslate2")
    parser.add_argument("--dtype", help="in place of each workload's own")
    parser.add_argument("--ceilings", type=float, nargs=2, metavar=("GFLOPS", "GBPS"), help="of this machine")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--try_mkl", action="store_true", help="also try CTranslate2 with MKL forced on")
    parser.add_argument("--peer_python", default=sys.executable, help="a Python with ctranslate2 and transformers")
    arguments = parser.parse_args()
    if arguments.random_weights and "ctranslate2" in arguments.engines:
        parser.error("--random_weights needs --engines decodax transformers transformers-compiled")
    print(HEADER, flush=True)
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            print(*measure(name, arguments, scratch), sep="\n", flush=True)


if __name__ == "__main__":
    main()
