import jax
import numpy as np
import pytest
import reference
import tiny
from flax import nnx

from decodax.layers.weights.linear import Linear, dropout


@pytest.mark.parametrize("rows", [1, 4, 200])
def test_a_projection_is_the_matrix_product_for_few_rows_and_many(rows):
    layer, x = tiny.randomized(Linear(8, 5, bias=True, rngs=nnx.Rngs(0), dtype="float32")), tiny.normal(rows, 8)
    np.testing.assert_allclose(layer(x), reference.linear(layer, x), atol=1e-5)
    gradient = jax.grad(lambda layer: layer(x).sum())(layer)
    np.testing.assert_allclose(gradient.weight[...], np.tile(x.sum(0), (5, 1)), atol=1e-4)


def test_dropout_drops_its_rate_and_keeps_the_mean():
    kept = np.asarray(dropout(np.ones(20_000), 0.25, jax.random.key(0)))
    assert (kept == 0).mean() == pytest.approx(0.25, abs=0.01)
    np.testing.assert_allclose(kept[kept != 0], 4 / 3, rtol=1e-6)
