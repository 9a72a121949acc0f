"""All that needs a GPU, in one report: its tests, parity with transformers, and a benchmark on random weights.

It needs no network. Everything starts and compiles at once, and the engines are then timed in turn.
"""

import argparse
import importlib.metadata
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from concurrent import futures

from run import HEADER, Worker, job_of, rows_of, settings
from workloads import WORKLOADS

CHECKS = {
    "GPU tests": ["-m", "gpu", "tests/layers/kernels/gpu", "tests/runtime/engine/test_accelerators.py"],
    "Parity with transformers": ["tests/parity/test_tiny_families.py"],
}
DTYPES = {
    "translate": "float32",
    "long-prompt": "float32",
    "llama-1b": "bfloat16",
    "best-of-n": "float32",
}
ENGINES = ("decodax", "decodax-pallas", "transformers", "transformers-compiled")
_DEVICE = "import jax; print(jax.devices()[0].device_kind)"


def check(title: str, seconds: float) -> tuple[bool, str]:
    """Whether some tests pass in time, and their section of the report."""
    # Without the tests' usual settings, so that they meet XLA as users do.
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "--tb=short", "--disable-warnings"]
    command += ["-n", str(max(1, (os.cpu_count() or 1) // 4)), *CHECKS[title]]
    ended = subprocess.run(["timeout", "-s", "INT", str(seconds), *command], capture_output=True, text=True)
    return not ended.returncode, f"## {title}\n\n```\n{(ended.stdout + ended.stderr).strip()}\n```"


def started(name: str, scratch: str, deadline: float, engines: list[str]) -> dict[str, futures.Future[Worker]]:
    """Each engine's worker for a workload, once it has made its first run or failed."""
    job = job_of(name, DTYPES.get(name), random_weights=os.path.join(scratch, name))
    with futures.ThreadPoolExecutor(len(engines)) as pool:
        jobs = [job | {"engine": engine, "setting": settings(engine, WORKLOADS[name])[0]} for engine in engines]
        return {one["engine"]: pool.submit(Worker, sys.executable, one, deadline - time.monotonic()) for one in jobs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=pathlib.Path, required=True)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(DTYPES))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES, help="decodax-pallas needs Hopper")
    parser.add_argument("--seconds", type=float, default=360, help="for the tests and the engines' first runs")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "2"}
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "2"
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        with futures.ThreadPoolExecutor(len(CHECKS) + len(arguments.workloads)) as pool:
            checks = [pool.submit(check, title, arguments.seconds) for title in CHECKS]
            starts = {
                name: pool.submit(started, name, scratch, start + arguments.seconds, arguments.engines)
                for name in arguments.workloads
            }
            device = subprocess.run([sys.executable, "-c", _DEVICE], check=True, stdout=subprocess.PIPE, text=True)
        passed, sections = map(list, zip(*(one.result() for one in checks), strict=True))
        table = [HEADER]
        for name, engines in starts.items():
            failed = [engine for engine, worker in engines.result().items() if worker.exception()]
            workers = [worker.result() for worker in engines.result().values() if not worker.exception()]
            passed.append(not failed)
            if workers:
                table += rows_of(name, workers, arguments.rounds)
            table += [f"| {name} | {engine} | failed, or ran out of time |" for engine in failed]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch", "transformers"))
    summary = f"{'Passed' if all(passed) else 'Failed'} in {time.monotonic() - start:.0f} s, with {versions}."
    benchmark = "## Benchmark\n\nCold times include waiting for the other processes.\n\n" + "\n".join(table)
    report = "\n\n".join([f"# decodax on {device.stdout.strip()}", summary, *sections, benchmark]) + "\n"
    arguments.report.write_text(report, encoding="utf-8")
    print(report)
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
