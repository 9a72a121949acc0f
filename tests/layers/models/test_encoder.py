import numpy as np
import pytest
import reference
import tiny

import decodax


@pytest.mark.parametrize("positions", [tiny.RELATIVE, decodax.RotaryPositions(), decodax.LearnedPositions(offset=2)])
def test_an_encoder_matches_numpy_on_each_rows_real_tokens(positions):
    encoder, ids = tiny.model(decodax.EncoderConfig(**tiny.SIZES, positions=positions, max_positions=9)), tiny.ids(2, 9)
    found = tiny.full_pass(encoder, ids, lengths=np.array([9, 4]))
    np.testing.assert_allclose(found[0], reference.stack(encoder, ids[0]), atol=2e-5)
    np.testing.assert_allclose(found[1, :4], reference.stack(encoder, ids[1, :4]), atol=2e-5)
