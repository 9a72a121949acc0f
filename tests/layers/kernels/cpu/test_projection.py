from concurrent import futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from both_ways import both_ways
from hypothesis import example, given, settings
from hypothesis import strategies as st

from decodax.layers.kernels.products import float_product, int8_product
from decodax.layers.weights.int8 import Int8Matrix

SIZES = st.tuples(st.integers(1, 11), st.integers(1, 150), st.integers(8, 70))
# Several chunks, and several blocks of rows.
LARGE = (90, 1100, 401)


def operands(rows, inputs, outputs):
    """With NaN in the last row and, where there are any, in those that are not used."""
    x = tiny.normal(rows, inputs)
    used = np.random.default_rng(inputs).random(rows) < 0.8
    x[~used] = np.nan
    x[-1, -1] = np.nan if rows > 2 else 1
    return x, used, tiny.normal(outputs, inputs, seed=1) * inputs**-0.5


@pytest.mark.parametrize(
    ("x_type", "weight_type"),
    [("float32", "float32"), ("float32", "bfloat16"), ("float32", "float16"), ("bfloat16",) * 2, ("float16",) * 2],
)
@settings(max_examples=8)
@example(LARGE)
@given(SIZES)
def test_used_rows_equal_the_reference_and_the_others_are_zero(x_type, weight_type, sizes):
    x, used, weight = operands(*sizes)
    found, expected = both_ways(float_product, x.astype(jnp.dtype(x_type)), used, weight.astype(jnp.dtype(weight_type)))
    np.testing.assert_allclose(found[used], expected[used], atol=1e-5)
    assert not found[~used].any()


@settings(max_examples=8)
@example(LARGE)
@given(SIZES)
def test_int8_rounds_and_sums_as_the_reference_does(sizes):
    x, used, weight = operands(*sizes)
    found, expected = both_ways(int8_product, x, used, *Int8Matrix.pack(weight))
    np.testing.assert_allclose(found[used], expected[used], rtol=1e-6)
    assert not found[~used].any()


def test_a_rows_bits_depend_on_neither_its_neighbours_nor_other_threads():
    x = tiny.normal(LARGE[0], LARGE[1])
    weight = jnp.asarray(tiny.normal(LARGE[2], LARGE[1], seed=1))
    product = jax.jit(float_product)
    whole = np.asarray(product(x, np.ones(len(x), bool), weight))

    def agrees(seed):
        used = np.random.default_rng(seed).random(len(x)) < seed / 64
        return np.array_equal(product(x, used, weight), whole * used[:, None])

    with futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, range(64)))
