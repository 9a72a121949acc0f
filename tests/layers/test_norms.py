import numpy as np
import pytest
import reference
import tiny
from flax import nnx

import decodax
from decodax.layers.norms import build_norm


@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_norm_keeps_float32_accuracy_far_from_zero(kind, dtype):
    config, x = decodax.NormConfig(kind=kind, epsilon=0.1), tiny.normal(3, 16) + 100
    layer = tiny.randomized(build_norm(config, 16, rngs=nnx.Rngs(0), dtype=dtype))
    np.testing.assert_allclose(layer(x), reference.norm(layer, config, x.astype(float)), atol=5e-5)
