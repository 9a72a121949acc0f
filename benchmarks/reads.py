"""Decodes a workload on the CPU as an accelerator would, and counts the keys that its steps read.

python benchmarks/reads.py translate --sentences newstest2013.en
"""

import argparse
import collections
import dataclasses
from typing import Any

import engines
import jax
import jax.numpy as jnp
from workloads import WORKLOADS

from decodax.decoding import loop
from decodax.decoding.state import SearchState
from decodax.layers.kernels import platform
from decodax.layers.kernels.gpu.products import TILE


def _counts(state: SearchState) -> dict[str, Any]:
    """One layer's cells that are filled, that exist, and that lie in a tile before the last filled one."""
    [table] = state.cache.tables.values()
    parts = [table.prompt >= 0, table.generated >= 0]
    if table.ancestors is not None:
        parts[1] = jnp.repeat(parts[1], table.ancestors.shape[1], axis=1)
    if state.cache.source is not None:
        parts.append(state.cache.source.tokens.real)
    counts = collections.Counter()
    for part in parts:
        filled = part & jnp.repeat(~state.done, len(part) // len(state.done))[:, None]
        reach = jnp.where(filled, jnp.arange(1, part.shape[1] + 1), 0).max(axis=1, initial=0)
        counts["filled"] += filled.sum()
        counts["auto"] += part.size
        counts["pallas"] += (-(-reach // TILE) * TILE).sum()
    return dict(counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--sentences")
    parser.add_argument("--articles")
    parser.add_argument("--backend", default="auto", choices=["auto", "pallas"])
    arguments = parser.parse_args()
    # The CPU's kernel stands in for the GPU's, and gets the same sizes.
    chosen = dataclasses.replace(platform.accelerator(), attends_in_kernel=arguments.backend == "pallas")
    platform.current = lambda: chosen
    totals = collections.Counter()
    step = loop.step

    def counted(*given: Any) -> SearchState:
        state = step(*given)
        totals["programs"] += 1
        jax.debug.callback(lambda counts: totals.update(jax.tree.map(int, counts)), _counts(state))
        return state

    loop.step = counted
    for name in arguments.workloads:
        workload = WORKLOADS[name]
        totals.clear()
        engines.load_decodax(workload.model, workload.options)(
            workload.inputs(arguments.sentences, arguments.articles, 0)
        )
        read = totals[arguments.backend]
        print(
            f"{name}: {read / totals['filled']:.2f} cells read for each filled, in {totals['programs']} programs",
            flush=True,
        )


if __name__ == "__main__":
    main()
