import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from decodax.decoding.top_k import top_k


@given(
    seed=st.integers(0, 999),
    width=st.sampled_from([9, 3001]),
    count=st.sampled_from([1, 8]),
    banned=st.sampled_from([0, 0.999]),
)
def test_top_k_equals_sorting_even_with_ties_and_bans(seed, width, count, banned):
    random = np.random.default_rng(seed)
    values = np.where(random.random((3, width)) < banned, -np.inf, random.normal(size=(3, width)).round(1)).astype(
        np.float32
    )
    best, index = map(np.asarray, jax.jit(top_k, static_argnums=1)(values, count))
    np.testing.assert_array_equal(best, -np.sort(-values)[:, :count])
    np.testing.assert_array_equal(index[:, 0], values.argmax(1))
    for row, real in enumerate(np.isfinite(best)):
        np.testing.assert_array_equal(values[row, index[row, real]], best[row, real])
        assert len(set(index[row, real])) == real.sum()
