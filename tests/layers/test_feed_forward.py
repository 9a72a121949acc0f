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
