import jax
import numpy as np
import pytest
import tiny
from flax import nnx

from decodax.layers.weights.convolution import Convolution


@pytest.mark.parametrize(("stride", "frames"), [(1, 7), (2, 7), (2, 8)])
def test_it_equals_jaxs_convolution(stride, frames):
    layer = tiny.randomized(Convolution(3, 9, stride=stride, rngs=nnx.Rngs(0), dtype="float32"))
    x = jax.numpy.asarray(tiny.normal(2, frames, 3))
    kernel = layer.weight.dense().reshape(9, 3, 3)
    expected = jax.lax.conv(x.transpose(0, 2, 1), kernel, (stride,), [(1, 1)], "highest").transpose(0, 2, 1)
    found = layer.slide(x, jax.numpy.ones((2, frames), bool))
    np.testing.assert_allclose(found, np.asarray(expected) + np.asarray(layer.bias[...]), atol=1e-5)
