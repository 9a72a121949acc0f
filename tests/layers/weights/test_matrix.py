import jax
import numpy as np
import pytest
import tiny
from flax import nnx

import decodax
from decodax.layers.weights.matrix import Matrix

DENSE = tiny.normal(6, 16) * np.float32([[1e-3], [1], [50], [0], [1], [1]])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_every_type_gives_the_same_rows_and_products(dtype):
    dense, x = (jax.numpy.asarray(array, dtype) for array in (DENSE, tiny.normal(1, 16, seed=1)))
    exact, weight = np.asarray(dense, np.float32), Matrix(dense)
    np.testing.assert_array_equal(weight.rows(np.array([[2, 0]])), exact[None, [2, 0]])
    np.testing.assert_allclose(weight.project(x), np.asarray(x, np.float32) @ exact.T, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_narrow_model_has_its_weights_within_half_a_step_and_survives_saving(dtype, tmp_path):
    def matrices(model):
        return [np.asarray(node.dense(), np.float32) for _, node in nnx.iter_graph(model) if isinstance(node, Matrix)]

    model, ids = tiny.model(tiny.SEQ2SEQ), tiny.ids(2, 6)
    decodax.Generator(model).save(tmp_path / "wide")
    narrow = decodax.load(tmp_path / "wide", dtype=dtype)
    # Half a step is at most 1/254 of a row's largest in int8, and 1/256 in bfloat16.
    for exact, rounded in zip(matrices(model), matrices(narrow.model), strict=True):
        assert 0 < (np.abs(rounded - exact) / np.abs(exact).max(axis=1, keepdims=True)).max() < 1 / 253.9
    found = tiny.full_pass(narrow.model, ids, ids)
    narrow.save(tmp_path / "narrow")
    again = [decodax.load(tmp_path / "narrow", dtype=dtype).model, *[decodax.quantize(model)] * (dtype == "int8")]
    for one in again:
        np.testing.assert_allclose(tiny.full_pass(one, ids, ids), found, atol=1e-5)
