import numpy as np
import tiny
from both_ways import both_ways
from hypothesis import example, given, settings
from hypothesis import strategies as st

from decodax.layers.kernels.groups import group_maxima, group_totals


@settings(max_examples=6)
@example(rows=9, vocab_size=50257)
@given(rows=st.integers(4, 7), vocab_size=st.integers(1024, 1300))
def test_maxima_and_totals_equal_the_references(rows, vocab_size):
    scores = 15 * tiny.normal(rows, vocab_size) - 20
    scores[0, -1] = np.nan
    scores[0, 5] = -np.nan
    scores[1, :300] = -np.inf
    scores[2] = -abs(scores[2])
    found, expected = both_ways(group_maxima, scores)
    np.testing.assert_array_equal(found, expected)
    found, expected = both_ways(group_totals, scores, np.nanmax(scores, axis=1, keepdims=True))
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-37)
