import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from decodax.decoding.top_k import best_tokens


@given(
    seed=st.integers(0, 999),
    width=st.sampled_from([9, 3001]),
    count=st.sampled_from([1, 8]),
    banned=st.sampled_from([0, 0.999]),
)
def test_the_best_tokens_are_those_of_sorting_even_with_ties_bans_and_dead_beams(seed, width, count, banned):
    random = np.random.default_rng(seed)
    scores = np.where(random.random((2, 3, width)) < banned, -np.inf, random.integers(-99, 0, (2, 3, width)))
    offsets = np.array([[0, -1, -0.5], [-2, 0, -np.inf]])
    sums = scores + offsets[:, :, None]
    scores[1, 2] = np.nan
    found = jax.jit(best_tokens, static_argnums=2)(scores.reshape(6, width), offsets, count)
    best, beam, token = map(np.asarray, found)
    np.testing.assert_array_equal(best, -np.sort(-sums.reshape(2, -1))[:, :count])
    np.testing.assert_array_equal(beam[:, 0] * width + token[:, 0], sums.reshape(2, -1).argmax(1))
    for row, real in enumerate(np.isfinite(best)):
        np.testing.assert_array_equal(sums[row, beam[row, real], token[row, real]], best[row, real])
        assert len(set((beam * width + token)[row, real])) == real.sum()
