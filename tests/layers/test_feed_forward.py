import subprocess
import sys

import numpy as np
import pytest
import reference
import tiny

import decodax


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_feed_forward_matches_numpy(activation, gated):
    layer, x = (
        tiny.layer(decodax.FeedForwardConfig(activation=activation, gated=gated, bias=True)),
        tiny.normal(1, 5, 16),
    )
    found, _ = layer(x, None, decodax.LayerContext(tokens=decodax.Tokens.of(1, 5)))
    np.testing.assert_allclose(found, reference.feed_forward(layer, x), atol=1e-5)


def test_our_layers_can_be_built_before_any_model():
    code = """
import decodax
from flax import nnx
site = decodax.LayerSite(dim=4, num_heads=1, default_mask=decodax.Causal(), rngs=nnx.Rngs(0), dtype="float32")
print(type(decodax.build_layer(decodax.FeedForwardConfig(), site)).__name__)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.strip() == "FeedForward", done.stderr
