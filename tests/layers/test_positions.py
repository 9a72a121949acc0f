import math

import jax.numpy as jnp
import numpy as np
import pytest
import reference
import tiny

import decodax
from decodax.layers.positions import distance_buckets, rotary_frequencies, rotate


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rotation_is_that_of_complex_numbers_even_at_late_positions(dtype):
    positions, x = np.array([0, 256, 257, 4095]), np.tile(tiny.normal(64), (4, 1)).astype(jnp.dtype(dtype))
    found = np.asarray(rotate(jnp.asarray(x)[None], jnp.asarray(positions)[None], decodax.RotaryPositions())[0])
    np.testing.assert_allclose(found, reference.rotate(x.astype(float), positions, 10_000), atol=1e-3)
    assert np.abs(found[1] - found[2]).max() > 0.1


def test_linear_scaling_divides_every_frequency():
    config = decodax.RotaryPositions(base=16, scaling=decodax.LinearScaling(factor=4))
    np.testing.assert_allclose(rotary_frequencies(config, 4), [1 / 4, 1 / 16])


def test_llama3_scaling_keeps_fast_frequencies_slows_slow_ones_and_blends_between():
    scaling = decodax.Llama3Scaling(
        factor=8, low_freq_factor=1, high_freq_factor=4, original_max_position_embeddings=100
    )
    blend = (100 * 0.1 / (2 * math.pi) - 1) / 3
    found = rotary_frequencies(decodax.RotaryPositions(base=1000, scaling=scaling), 6)
    np.testing.assert_allclose(found, [1, 0.1 * (blend + (1 - blend) / 8), 0.01 / 8], rtol=1e-6)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_buckets_are_exact_nearby_and_logarithmic_further_away(bidirectional):
    config = decodax.RelativePositions()
    expected = [reference.bucket(offset, config, bidirectional) for offset in range(-128, 129)]
    assert distance_buckets(config, bidirectional).tolist() == expected
