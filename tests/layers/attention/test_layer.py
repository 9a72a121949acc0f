import numpy as np
import pytest
import reference
import tiny

import decodax
from decodax.layers.attention.biases import DenseBias

CONFIGS = [
    decodax.AttentionConfig(),
    decodax.AttentionConfig(num_kv_heads=1, head_dim=6, scale=0.7),
    decodax.AttentionConfig(num_kv_heads=2, qkv_bias=True, output_bias=True, qk_norm=decodax.NormConfig()),
]
ROTARY = decodax.RotaryPositions(base=50)


@pytest.mark.parametrize("config", CONFIGS)
def test_self_attention_matches_numpy_in_a_full_pass_and_in_steps(config):
    layer, x = tiny.layer(config), tiny.normal(1, 6, 16)
    expected = reference.attention(layer, x[0], np.tri(6, dtype=bool), rotary=ROTARY)
    found, _ = tiny.full_pass(layer, x, None, decodax.LayerContext(tokens=decodax.Tokens.of(1, 6), rotary=ROTARY))
    np.testing.assert_allclose(found[0], expected, atol=1e-5)

    cache = layer.init_states(decodax.StateSpec(batch_size=1, max_sequence_length=8, prompt_capacity=8))
    table = cache.empty_table()
    for start, end in [(0, 4), (4, 5), (5, 6)]:
        tokens = decodax.Tokens.of(1, end - start, offset=start)
        table, placement = table.place(tokens)
        context = decodax.LayerContext(tokens=tokens, rotary=ROTARY, placements={0: placement})
        found, cache = tiny.full_pass(layer, x[:, start:end], cache, context)
        np.testing.assert_allclose(found[0], expected[start:end], atol=1e-5)


@pytest.mark.parametrize("config", CONFIGS)
def test_cross_attention_matches_numpy_over_the_real_source(config):
    layer = tiny.layer(config, cross=True, default_mask=decodax.Bidirectional())
    x, source, bias = tiny.normal(1, 3, 16), tiny.normal(1, 7, 16, seed=1), tiny.normal(1, 4, 3, 7, seed=2)
    context = decodax.LayerContext(
        tokens=decodax.Tokens.of(1, 3),
        source=decodax.Tokens.of(1, 7, lengths=[5]),
        source_data=source,
        source_bias=DenseBias(bias),
    )
    expected = reference.attention(layer, x[0], True, source=source[0, :5], bias=bias[0, :, :, :5])
    np.testing.assert_allclose(tiny.full_pass(layer, x, None, context)[0][0], expected, atol=1e-5)
