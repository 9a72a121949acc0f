"""Where a workload's warm time goes, by HLO operation, on the CPU. Concurrent operations each count in full.

python benchmarks/profile_ops.py translate --sentences newstest2013.en
"""

import argparse
import collections
import pathlib
import re
import tempfile
import time
from collections.abc import Callable

import engines
import jax
from workloads import WORKLOADS


def profile(run: Callable[[], object], rows: int = 20) -> None:
    run()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            start = time.perf_counter()
            run()
            print(f"{time.perf_counter() - start:.2f} s")
        data = jax.profiler.ProfileData.from_file(str(next(pathlib.Path(folder).rglob("*.xplane.pb"))))
    seconds, counts = collections.Counter(), collections.Counter()
    for event in (event for plane in data.planes for line in plane.lines for event in line.events):
        stats = dict(event.stats)
        if "hlo_op" in stats and not event.name.startswith(("while", "cond", "call", "end:")):
            name = stats["hlo_module"], re.sub(r"\.\d+|\.clone", "", event.name)
            seconds[name] += event.duration_ns / 1e9
            counts[name] += 1
    for name, total in seconds.most_common(rows):
        print(f"{total:7.3f} s {counts[name]:7} × {' '.join(name)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--sentences")
    parser.add_argument("--articles")
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.workload]
    engine = engines.load_decodax(workload.model, workload.options)
    inputs = workload.inputs(arguments.sentences, arguments.articles, 0)
    profile(lambda: [engine(rows) for rows in ([[row] for row in inputs] if workload.one_call_each else [inputs])])
