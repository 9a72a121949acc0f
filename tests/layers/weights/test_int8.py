import jax
import numpy as np
import pytest
import tiny

import decodax
from decodax.layers.weights.int8 import Int8Head, Int8Matrix

DENSE = tiny.normal(6, 16) * np.float32([[1e-3], [1], [50], [0], [1], [1]])


@pytest.mark.parametrize("rows", [1, 3])
def test_int8_products_are_those_of_both_sides_rounded_row_by_row(rows):
    def rounded(array):
        steps = np.maximum(np.abs(array).max(axis=1, keepdims=True), 1e-9) / 127
        return np.round(array / steps) * steps

    x, weight = tiny.normal(rows, 16, seed=1), Int8Matrix(jax.device_put(Int8Matrix.pack(DENSE)))
    np.testing.assert_allclose(weight.dense(), rounded(DENSE), rtol=1e-6)
    np.testing.assert_allclose(weight.project(x), rounded(x) @ rounded(DENSE).T, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("dim", [7, 24, 128])
def test_a_head_keeps_its_logits_when_an_input_is_huge_where_the_rows_agree(dim):
    table, x = tiny.normal(500, dim), tiny.normal(3, dim, seed=1)
    table[:, 0], x[:, 0] = 2 + table[:, 0] / 100, 300
    table[:, 1] = 5
    head = Int8Head(Int8Head.pack(table))
    exact = x @ np.asarray(head.dense(), np.float32).T
    # Each side's rounding error is about 1% of its deviation. Plain rounding would turn most inputs into 0 or ±2.4.
    assert (head.project(x) - exact).std() < 0.02 * exact.std(axis=1).mean()
    np.testing.assert_array_equal(head.rows(np.array([4])), table[[4]].astype(jax.numpy.bfloat16).astype(np.float32))


@pytest.mark.parametrize("tied", [True, False])
def test_only_the_table_that_gives_logits_gets_integers(tied):
    model = decodax.quantize(tiny.model(tiny.DECODER.override(tie_embeddings=tied)))
    assert [isinstance(table, Int8Head) for table in (model.embedding, model.head)] == [tied, not tied]
