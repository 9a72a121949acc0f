"""Times decodax's attention against `jax.nn.dot_product_attention` with a dense mask, taking turns.

python benchmarks/attention.py --lengths 8192
"""

import argparse
import functools
import statistics
import time

import jax
import numpy as np

import decodax
from decodax.layers.attention.backends import attend
from decodax.layers.attention.dense import Keys, Pattern, Queries
from decodax.layers.attention.masks import within_segments

HEADS, HEAD_DIM = 8, 64
CASES = {
    "causal": (decodax.Causal(), 1),
    "window 256": (decodax.SlidingWindow(size=256), 1),
    "16 packed segments": (decodax.Causal(), 16),
}


@functools.partial(jax.jit, static_argnames=("mask", "backend"))
def ours(qkv: jax.Array, tokens: decodax.Tokens, mask: decodax.Mask, backend: str) -> jax.Array:
    query, key, value = qkv.swapaxes(2, 3)
    queries = Queries(query[:, :, None] * HEAD_DIM**-0.5, tokens)
    return attend(queries, [Keys(key, value, tokens)], Pattern(mask), backend).output()[:, :, 0].swapaxes(1, 2)


@jax.jit
def theirs(qkv: jax.Array, mask: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(*qkv, mask=mask)


def measure(length: int, case: str, arguments: argparse.Namespace) -> None:
    mask, segments = CASES[case]
    qkv = jax.random.normal(jax.random.key(0), (3, 1, length, HEADS, HEAD_DIM), arguments.dtype)
    tokens = decodax.Tokens.of(1, length, segment_ids=1 + np.arange(length)[None] * segments // length)
    runs = {"peer": functools.partial(theirs, qkv, decodax.dense_mask(within_segments(mask), tokens))}
    runs |= {backend: functools.partial(ours, qkv, tokens, mask, backend) for backend in arguments.backends}
    outputs, times = {name: np.asarray(run(), np.float32) for name, run in runs.items()}, {name: [] for name in runs}
    for _ in range(arguments.rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run().block_until_ready()
            times[name].append(time.perf_counter() - start)
    for name in arguments.backends:
        ratio = statistics.median(peer / own for peer, own in zip(times["peer"], times[name], strict=True))
        own, peer = (1e3 * statistics.median(times[one]) for one in (name, "peer"))
        gap = np.abs(outputs[name] - outputs["peer"]).max()
        print(f"| {length} | {case} | {name} | {own:.1f} | {peer:.1f} | {ratio:.2f} | {gap:.0e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[8192])
    parser.add_argument("--backends", nargs="+", default=["auto"], choices=["auto", "dense", "blockwise", "pallas"])
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print("| tokens | mask | back end | ms | peer's ms | × faster | largest difference |\n" + "|---" * 7 + "|")
    for length in arguments.lengths:
        for case in arguments.cases:
            measure(length, case, arguments)


if __name__ == "__main__":
    main()
