"""The GPU kernel over a cache, against NumPy in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hopper import either_way, recent_jax

from decodax.configs import masks
from decodax.layers.attention.biases import DenseBias, RelativeBias
from decodax.layers.attention.dense import Keys, Pattern, Queries
from decodax.layers.kernels.gpu import attention, cached
from decodax.layers.tokens import Tokens

# The relative error of one weight as it enters the second product. TF32 would be 2**-11.
ROUNDING = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-19}


@dataclasses.dataclass(frozen=True)
class Case:
    """`filled` counts each input's keys. An input with none is idle."""

    filled: tuple[int, ...]
    cells: int = 128
    beams: int = 4
    ancestry: str | None = "lineage"
    bias: str | None = None
    dtype: str = "float32"
    kv_heads: int = 1
    group: int = 1
    head_dim: int = 64

    def build(self):
        """The kernel's arguments, and what is added to each logit, [batch, heads, beams, cells]."""
        random = np.random.default_rng(0)
        batch = len(self.filled)
        heads = self.kv_heads * self.group
        filled = np.array(self.filled)[:, None]
        cell = np.arange(self.cells)[None]
        run = self.beams if self.ancestry == "ancestors" else 1
        position = np.where(cell < filled, cell // run, -1).astype(np.int32)
        now = np.broadcast_to(filled // run, (batch, self.beams)).astype(np.int32)

        def normal(*shape, scale=1.0):
            return jnp.asarray(scale * random.normal(size=(batch, self.kv_heads, *shape, self.head_dim)), self.dtype)

        vectors = normal(self.group, self.beams, scale=self.head_dim**-0.5)
        queries = Queries(vectors, Tokens(now, (now > 0).astype(np.int32)))
        tokens = Tokens(position[:, ::run], (position[:, ::run] >= 0).astype(np.int32))
        keys = Keys(normal(self.cells), normal(self.cells), tokens)
        shown = np.broadcast_to((position >= 0)[:, None], (batch, self.beams, self.cells))
        if self.ancestry == "lineage":
            keys = keys.replace(lineage=random.random(shown.shape) < 0.6)
            shown = shown & keys.lineage
        elif self.ancestry == "ancestors":
            ancestors = cell[:, None, ::run] + random.integers(run, size=(batch, self.beams, self.cells // run))
            keys = keys.replace(ancestors=ancestors.astype(np.int32))
            shown = shown & (ancestors[..., None] == cell[None, None]).any(axis=2)
        bias = None
        added = np.zeros((batch, heads, self.beams, self.cells))
        if self.bias == "relative":
            bias = RelativeBias(random.normal(size=(heads, 41)).astype(np.float32))
            distance = np.clip(position[:, None] - now[:, :, None], -20, 20)
            added = bias.by_distance[:, distance + 20].swapaxes(0, 1)
        elif self.bias == "dense":
            bias = DenseBias(random.normal(size=(batch, 1, 1, self.cells)).astype(np.float32))
            added += bias.table
        return (queries, keys, Pattern(masks.Causal(), bias)), np.where(shown[:, None], added, -np.inf)


CASES = {
    "beams, one idle input": Case((70, 0, 5), bias="relative", kv_heads=2),
    "grouped heads, shared among warpgroups": Case((330,), cells=512, beams=8, group=3, dtype="bfloat16"),
    "one row, more tiles than buffers": Case((190,), cells=192, beams=1, ancestry=None, dtype="float16"),
    "a source with biases": Case((128, 9), ancestry=None, bias="dense", group=2, head_dim=128),
    "wide beams": Case((160,), cells=256, beams=32, ancestry="ancestors", bias="relative", group=3),
    "sizes to pad": Case((70, 3), cells=90, beams=3, group=23, head_dim=24),
    "the widest head": Case((65,), beams=2, dtype="bfloat16", head_dim=256),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def assert_equals_numpy(case, found, queries, keys, added):
    q, k, v = (np.asarray(array).astype(np.float64) for array in (queries.vectors, keys.keys, keys.values))
    weights = np.exp(np.einsum("bhgtd,bhsd->bhgts", q, k) + added.reshape(*q.shape[:4], -1))
    total = weights.sum(axis=-1, keepdims=True)
    weights /= np.where(total == 0, 1, total)
    error = (ROUNDING[case.dtype] + ROUNDING["float32"]) * (weights @ abs(v)[:, :, None])
    assert (abs(np.asarray(found.output()) - weights @ v[:, :, None]) <= error).all()
    np.testing.assert_allclose(np.exp(np.asarray(found.log_total())), total, rtol=1e-5)


@each_case
@either_way
def test_the_kernel_equals_numpy(case):
    (queries, keys, pattern), added = case.build()
    assert_equals_numpy(case, jax.jit(cached.attend_in_kernel)(queries, keys, pattern), queries, keys, added)


@either_way
def test_tiles_that_are_not_filled_are_never_read():
    case = Case((64, 0, 100), cells=192)
    (queries, keys, pattern), added = case.build()
    # A weight of 0 would not hide these.
    poisoned = keys.values.at[0, :, 64:].set(jnp.nan).at[1].set(jnp.nan).at[2, :, 128:].set(jnp.nan)
    found = jax.jit(cached.attend_in_kernel)(queries, keys.replace(values=poisoned), pattern)
    assert_equals_numpy(case, found, queries, keys, added)


@either_way
def test_a_nan_stays_with_its_query():
    (queries, keys, pattern), _ = Case((70, 70)).build()
    queries = queries.replace(vectors=queries.vectors.at[0, 0, 0, 2, 5].set(jnp.nan))
    output = jax.jit(cached.attend_in_kernel)(queries, keys, pattern).output()
    assert np.argwhere(np.isnan(output).any(axis=4)).tolist() == [[0, 0, 0, 2]]


@recent_jax
@each_case
def test_the_kernel_lowers_for_cuda(case, monkeypatch):
    """Lowering checks every layout, which the interpreter ignores."""
    monkeypatch.setattr(attention, "_interpreter", lambda: None)
    # A new function object, so that no cached trace holds the interpreter.
    traced = jax.jit(functools.partial(cached.attend_in_kernel)).trace(*case.build()[0])
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
