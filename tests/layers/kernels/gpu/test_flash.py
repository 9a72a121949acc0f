"""The Pallas kernel: interpreted on the CPU with race detection, lowered for CUDA anywhere, compiled on a GPU."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hopper import either_way, recent_jax

from decodax.configs import masks
from decodax.configs.layers import AttentionConfig, BlockConfig
from decodax.configs.models import DecoderConfig
from decodax.layers.attention.backends import attend
from decodax.layers.attention.biases import DenseBias
from decodax.layers.attention.dense import LOWEST, Keys, Pattern, Queries, attend_densely
from decodax.layers.kernels import platform
from decodax.layers.kernels.gpu import attention, flash
from decodax.layers.models.decoder import Decoder
from decodax.layers.tokens import Tokens

# The relative error of one weight as it enters the second product.
ROUNDING = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 0}


@dataclasses.dataclass(frozen=True)
class Case:
    """`sees` restates the mask in NumPy, from the query's and the key's position."""

    mask: masks.Mask
    sees: Callable
    queries: Callable[[], Tokens] = lambda: Tokens.of(1, 150)
    keys: Callable[[], Tokens] | None = None
    dtype: str = "bfloat16"
    kv_heads: int = 1
    group: int = 1
    head_dim: int = 64

    def inputs(self):
        rng, rows, columns = np.random.default_rng(0), self.queries(), (self.keys or self.queries)()
        (batch, target), source = rows.position.shape, columns.position.shape[1]

        def normal(*shape, scale=1.0):
            sample = scale * rng.normal(size=(batch, self.kv_heads, *shape, self.head_dim))
            return jnp.asarray(sample.astype(jnp.dtype(self.dtype)))

        queries = Queries(normal(self.group, target, scale=2 * self.head_dim**-0.5), rows)
        return queries, Keys(normal(source), normal(source), columns), Pattern(self.mask)


def causal(query, key):
    return key <= query


def packed():
    return Tokens.of(1, 200, segment_ids=np.repeat([2, 1, 0, 3], [70, 9, 11, 110])[None])


def ring():
    return Tokens(np.roll(np.arange(256, dtype=np.int32), 100)[None], np.ones((1, 256), np.int32))


CASES = {
    "causal, more key tiles than cells": Case(masks.Causal(), causal, lambda: Tokens.of(1, 320)),
    "grouped heads": Case(masks.Causal(), causal, lambda: Tokens.of(1, 64), kv_heads=2, group=3, dtype="float16"),
    "padded and empty rows": Case(masks.Causal(), causal, lambda: Tokens.of(3, 100, lengths=np.array([100, 3, 0]))),
    "packed": Case(masks.Bidirectional(), lambda q, k: True, packed, dtype="float32", head_dim=24),
    "cross": Case(
        masks.Bidirectional(),
        lambda q, k: True,
        lambda: Tokens.of(2, 65),
        lambda: Tokens.of(2, 140, lengths=np.array([140, 7])),
        head_dim=256,
    ),
    "cached offset": Case(
        masks.Causal(),
        causal,
        lambda: Tokens.of(2, 64, offset=np.array([130, 5])),
        lambda: Tokens.of(2, 200),
        dtype="float32",
        head_dim=128,
    ),
    "window over a ring": Case(
        masks.SlidingWindow(size=30), lambda q, k: (k <= q) & (q - k < 30), lambda: Tokens.of(1, 128, offset=128), ring
    ),
    "chunked": Case(masks.Chunked(size=50), lambda q, k: (k <= q) & (q // 50 == k // 50), head_dim=80),
    "prefix of each row": Case(
        masks.PrefixLM(),
        lambda q, k: (k <= q) | (k < np.array([90, 10]).reshape(2, 1, 1)),
        lambda: Tokens.of(2, 128, prefix_lengths=np.array([90, 10])),
        dtype="float16",
        head_dim=192,
    ),
    "and, or": Case(
        masks.PrefixLM(length=70) & masks.BidirectionalWindow(size=20) | masks.SlidingWindow(size=40),
        lambda q, k: ((k <= q) | (k < 70)) & (abs(q - k) < 20) | (k <= q) & (q - k < 40),
    ),
    "function that hides whole rows": Case(
        masks.MaskFunction(function=lambda q, k: ~(q.position % 3 == 0) & (abs(q.position - k.position) // 8 == 9)),
        lambda q, k: (q % 3 != 0) & (abs(q - k) // 8 == 9),
    ),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def numpy_attention(queries, keys, sees):
    """The output, the log-total, and the output over the values' magnitudes, which scales its rounding error."""
    rows = jax.tree.map(lambda array: np.asarray(array)[:, :, None], queries.tokens)
    columns = jax.tree.map(lambda array: np.asarray(array)[:, None, :], keys.tokens)
    shown = sees(rows.position, columns.position) & (rows.segment == columns.segment) & (columns.segment != 0)
    q, k, v = (np.asarray(array).astype(np.float64) for array in (queries.vectors, keys.keys, keys.values))
    weights = np.exp(np.einsum("bhgtd,bhsd->bhgts", q, k)) * shown[:, None, None]
    total = weights.sum(axis=-1, keepdims=True)
    divisor = np.where(total == 0, 1, total)
    weights /= divisor
    return weights @ v[:, :, None], np.where(total == 0, LOWEST, np.log(divisor)), weights @ abs(v)[:, :, None]


@each_case
@either_way
def test_the_kernel_equals_numpy_and_dense_attention(case):
    queries, keys, pattern = case.inputs()
    output, log_total = jax.device_get(jax.jit(flash.flash_forward)(queries, keys, pattern))
    expected, expected_log_total, magnitude = numpy_attention(queries, keys, case.sees)
    error = ROUNDING[case.dtype] * magnitude + 1e-5
    assert (output.dtype, log_total.dtype) == (np.float32, np.float32)
    np.testing.assert_array_less(abs(output - expected), error)
    np.testing.assert_allclose(log_total, expected_log_total, rtol=0, atol=2e-5)
    assert not output[expected_log_total[..., 0] == LOWEST].any()
    dense = jax.jit(lambda *inputs: attend_densely(*inputs).output())(queries, keys, pattern)
    np.testing.assert_array_less(abs(output - np.asarray(dense)), 2 * error)


@either_way
def test_key_tiles_out_of_reach_are_never_read():
    window = Case(
        masks.SlidingWindow(size=30),
        lambda q, k: (k <= q) & (q - k < 30),
        lambda: Tokens.of(1, 64, offset=128),
        lambda: Tokens.of(1, 256),
    )
    queries, keys, pattern = window.inputs()
    expected, _, magnitude = numpy_attention(queries, keys, window.sees)
    # A weight of 0 would not hide these.
    poisoned = keys.values.at[:, :, :64].set(jnp.nan).at[:, :, 192:].set(jnp.nan)
    output, _ = jax.jit(flash.flash_forward)(queries, keys.replace(values=poisoned), pattern)
    np.testing.assert_array_less(abs(np.asarray(output) - expected), ROUNDING["bfloat16"] * magnitude + 1e-5)


@either_way
def test_logits_beyond_the_range_of_exp_give_a_softmax():
    tokens, shape = Tokens.of(1, 128), (1, 1, 128, 64)
    # Every logit is 64 * 4 * 4 = 1024, so query i averages the values 0 to i.
    fours, values = jnp.full(shape, 4, jnp.bfloat16), jax.lax.broadcasted_iota(jnp.bfloat16, shape, 2)
    inputs = Queries(fours[None], tokens), Keys(fours, values, tokens), Pattern(masks.Causal())
    output, log_total = jax.jit(flash.flash_forward)(*inputs)
    np.testing.assert_allclose(output[0, 0, 0, :, 0], np.arange(128) / 2, rtol=1e-5)
    np.testing.assert_allclose(log_total.ravel(), 1024 + np.log(np.arange(1, 129)), rtol=1e-6)


def assert_close_in_float32(actual, expected):
    """To a fraction of the largest value: sums of a few float32 roundings."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * float(abs(expected).max()))


@either_way
def test_gradients_through_the_kernel_equal_dense_attentions():
    queries, keys, pattern = Case(masks.Causal(), causal, packed, dtype="float32", head_dim=16).inputs()

    def loss(backend, vectors, key_vectors, values):
        parts = [keys.replace(keys=key_vectors, values=values)]
        return jnp.sin(attend(queries.replace(vectors=vectors), parts, pattern, backend).output()).sum()

    gradients = jax.jit(jax.grad(loss, argnums=(1, 2, 3)), static_argnums=0)
    found, expected = (gradients(backend, queries.vectors, keys.keys, keys.values) for backend in ("pallas", "dense"))
    jax.tree.map(assert_close_in_float32, found, expected)


@either_way
def test_a_decoder_gives_the_same_logits_through_the_kernel():
    def decoder(backend):
        block = BlockConfig(attention=AttentionConfig(num_kv_heads=1, backend=backend))
        return Decoder(DecoderConfig(vocab_size=11, dim=32, num_layers=1, num_heads=2, block=block), rngs=nnx.Rngs(0))

    token_ids = np.random.default_rng(0).integers(11, size=(1, 70))
    run = jax.jit(lambda model: model(token_ids))
    traced = run.trace(decoder("pallas"))
    assert "wgmma" in str(traced.jaxpr)
    assert_close_in_float32(run(decoder("pallas")), run(decoder("dense")))


@recent_jax
@each_case
def test_the_kernel_lowers_for_cuda(case, monkeypatch):
    """Lowering checks every layout, which the interpreter ignores."""
    monkeypatch.setattr(attention, "_interpreter", lambda: None)
    monkeypatch.setattr(platform, "what_pallas_lacks", lambda: None)
    # A new function object, so that no cached trace holds the interpreter.
    traced = jax.jit(functools.partial(flash.flash_forward)).trace(*case.inputs())
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def plain_inputs(**changes):
    return Case(masks.Causal(), causal, lambda: Tokens.of(1, 64), **changes).inputs()


@either_way
def test_a_bias_and_its_gradient_equal_dense_attentions():
    queries, keys, pattern = Case(masks.Causal(), causal, lambda: Tokens.of(1, 70), dtype="float32").inputs()

    def loss(table, backend):
        return jnp.sin(attend(queries, [keys], pattern.replace(bias=DenseBias(table)), backend).output()).sum()

    table = np.random.default_rng(0).normal(size=(1, 1, 70, 70)).astype(np.float32)
    found, expected = (jax.jit(jax.value_and_grad(loss), static_argnums=1)(table, one) for one in ("pallas", "dense"))
    jax.tree.map(assert_close_in_float32, found, expected)


def test_a_bias_for_too_many_logits_is_refused():
    queries, keys, pattern = Case(masks.Causal(), causal, lambda: Tokens.of(1, 12000), head_dim=1).inputs()
    with pytest.raises(ValueError, match=r'bias for up to 134,217,728 logits, got 144,000,000.*backend="blockwise"'):
        attend(queries, [keys], pattern.replace(bias=DenseBias(jnp.zeros((1, 1, 1, 12000)))), "pallas")


def test_active_dropout_is_refused():
    queries, keys, pattern = plain_inputs()
    with pytest.raises(ValueError, match=r'dropout, got a rate of 0\.1.*backend="blockwise"'):
        attend(queries, [keys], pattern.replace(dropout_rate=0.1, dropout_key=jax.random.key(0)), "pallas")


@either_way
def test_dropout_without_a_key_or_a_rate_is_accepted():
    queries, keys, pattern = plain_inputs()
    for idle in (pattern.replace(dropout_rate=0.1), pattern.replace(dropout_key=jax.random.key(0))):
        assert jax.eval_shape(flash.flash_forward, queries, keys, idle)[0].shape == queries.vectors.shape


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head_dim": 257}, "up to 256 in bfloat16, got 257"),
        ({"head_dim": 129, "dtype": "float32"}, "up to 128 in float32, got 129"),
        ({"dtype": "float8_e4m3fn"}, "dtype.*float8_e4m3fn"),
    ],
)
def test_heads_that_the_kernel_cannot_hold_are_refused(changes, message):
    with pytest.raises(ValueError, match=message + '.*backend="blockwise"'):
        flash.flash_forward(*plain_inputs(**changes))


def test_mixed_dtypes_are_refused():
    queries, keys, pattern = plain_inputs()
    with pytest.raises(ValueError, match=r"got \['bfloat16', 'bfloat16', 'float16'\]"):
        flash.flash_forward(queries, keys.replace(values=keys.values.astype(jnp.float16)), pattern)


def test_a_jax_too_old_to_interpret_is_refused(monkeypatch):
    monkeypatch.setattr(platform, "current", platform.cpu)
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(ValueError, match=r'needs jax 0\.12\.1 or later.*backend="blockwise"'):
        flash.flash_forward(*plain_inputs())


@recent_jax
def test_a_gpu_without_wgmma_is_refused(monkeypatch):
    class Ampere:
        platform, compute_capability, device_kind = "gpu", "8.0", "NVIDIA A100"

    inputs = plain_inputs()
    monkeypatch.setattr(platform, "current", platform.accelerator)
    monkeypatch.setattr(jax, "devices", lambda: [Ampere()])
    with pytest.raises(ValueError, match=r'Hopper GPU.*got NVIDIA A100.*backend="blockwise"'):
        flash.flash_forward(*inputs)
