"""Compiles the engine's programs for an H100, with no GPU at hand, and counts what one step does.

pip install 'jax[cuda13]'
JAX_PLATFORMS=cpu python benchmarks/compiled.py translate best-of-n --layers 2
"""

import argparse
import functools
import pathlib
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from engines import with_backend
from hlo import Program
from jax.experimental import topologies
from random_weights import CONFIGS, DEFAULTS
from workloads import WORKLOADS, Workload

import decodax
from decodax.decoding.loop import stride_of
from decodax.layers.cache.keys import Stored
from decodax.layers.kernels import platform
from decodax.runtime.engine import prefill, programs, shapes
from decodax.runtime.engine.devices import replicas
from decodax.runtime.models.stacks import as_model
from decodax.runtime.text.batches import inputs_of

# An H100 SXM's published limits.
H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 84942979072 memory_bandwidth: 3352320000000
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } runtime_version { major: 13 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
BYTES_A_SECOND = 3.35e12
# Assumed, not measured.
SECONDS_A_KERNEL = 1e-6
SECONDS_A_WAIT = 20e-6


def _generator(workload: Workload, arguments: argparse.Namespace) -> decodax.Generator:
    config = CONFIGS[workload.model]
    config = config.override(with_backend(arguments.backend, hasattr(config, "encoder")))
    if arguments.layers:
        stacks = ("encoder.", "decoder.") if hasattr(config, "encoder") else ("",)
        config = config.override({f"{stack}num_layers": arguments.layers for stack in stacks})
    return decodax.Generator(decodax.build(config, dtype=arguments.dtype or workload.dtype), defaults=DEFAULTS)


def _compiled(device: Any, program: Any, *arguments: Any, **static: Any) -> Any:
    place = jax.sharding.SingleDeviceSharding(device)
    outlines = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place), arguments)
    return program.compiled(*outlines, **static)


class Compiled(NamedTuple):
    """The programs of a workload's first lane, and the shapes of its state."""

    prefill: Any
    advance: Any
    results: Any
    state: Any
    stride: int


def compile_workload(workload: Workload, generator: decodax.Generator, device: Any) -> Compiled:
    [replica] = replicas(as_model(generator.model), None)
    pipeline = generator.pipeline(None, **workload.options)
    inputs = workload.random_inputs()[: 1 if workload.one_call_each else None]
    job = pipeline.prepare(replica.spec, inputs_of(inputs, None, None, None))
    shape, requests = next(shapes.groups(replica.spec, job.plan, job.requests))
    slots = shapes.slots_for(shape, job.plan, len(requests), None)
    rows = shapes.staged_for(shape, slots)
    with mock.patch.object(prefill._prefill, "eval_shape", wraps=prefill._prefill.eval_shape) as outlined:
        staged = prefill.Prefiller(replica, pipeline.kept).outline(shape, rows, requests[:rows])
    plan = job.plan.replace(steps=shape.capacity.steps)
    state = programs.start.eval_shape(plan, replica.model, staged, np.int32(0), mesh=None, count=slots)
    stride = stride_of(plan)
    limits = (np.ones(slots, bool), np.int32(1), np.int32(1))
    build = functools.partial(_compiled, device)
    return Compiled(
        prefill=build(prefill._prefill, *outlined.call_args.args, **outlined.call_args.kwargs),
        advance=build(programs.advance, plan, replica.model, state, *limits, mesh=None, stride=stride),
        results=build(programs.results, plan, state.replace(cache=None, processor_state=None, history=None)),
        state=state,
        stride=stride,
    )


def counts(compiled: Compiled, in_float32: bool) -> dict[str, Any]:
    """A row of the report. The first six counts are those of one step."""
    advance = Program(compiled.advance.as_text())
    prefilling = Program(compiled.prefill.as_text())
    body = advance.main_loop()
    kernels = len(advance.kernels(body)) // compiled.stride
    waits = (1 + advance.waits(body)) / compiled.stride
    moved = sum(map(advance.bytes_moved, advance.kernels(body))) / compiled.stride
    least = max(moved / BYTES_A_SECOND, kernels * SECONDS_A_KERNEL) + waits * SECONDS_A_WAIT
    parts = jax.tree.leaves(compiled.state.cache, is_leaf=lambda node: isinstance(node, Stored))
    return {
        "kernels": kernels,
        "waits": waits,
        "MB moved": round(moved / 1e6),
        "temporary MB": round(compiled.advance.memory_analysis().temp_size_in_bytes / 1e6),
        "least ms": round(least * 1e3, 2),
        "copies of the cache": advance.copies({part.keys.size for part in parts if isinstance(part, Stored)} - {0}),
        "TF32 products": advance.products_left_to_tf32() + prefilling.products_left_to_tf32() if in_float32 else "",
        "loops that wait in prefill": prefilling.waits(),
        "in backtracking": Program(compiled.results.as_text()).waits(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--layers", type=int, help="in place of the model's own number, which takes minutes")
    parser.add_argument("--dtype", help="in place of each workload's own")
    parser.add_argument("--backend", default="auto", choices=["auto", "pallas"])
    parser.add_argument("--dump", metavar="FOLDER", help="writes each step's program there")
    arguments = parser.parse_args()
    platform.current = platform.accelerator
    platform.what_pallas_lacks = lambda: None
    [device] = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices
    for index, name in enumerate(arguments.workloads):
        workload = WORKLOADS[name]
        compiled = compile_workload(workload, _generator(workload, arguments), device)
        if arguments.dump:
            pathlib.Path(arguments.dump, f"{name}.hlo").write_text(compiled.advance.as_text(), encoding="utf-8")
        row = {"workload": name} | counts(compiled, (arguments.dtype or workload.dtype) == "float32")
        if not index:
            print("| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
        print("| " + " | ".join(map(str, row.values())) + " |", flush=True)


if __name__ == "__main__":
    main()
