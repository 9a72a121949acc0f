import drawing
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

PROBABILITIES = np.log([0.5, 0.25, 0.15, 0.1])


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        *(({"top_p": p}, kept) for p, kept in [(0.74, 2), (0.76, 3), (1, 4), (1e-8, 1), (0, 1)]),
        *(({"top_k": k}, kept) for k, kept in [(1, 1), (3, 3), (4, 4), (1000, 4)]),
        *(({"min_p": p}, kept) for p, kept in [(0.29, 3), (0.31, 2), (1, 1)]),
        ({"temperature": 0}, 1),
        ({"temperature": 1e-30}, 1),
        # Top-p sees what top-k leaves, renormalised (0.56, 0.28, 0.17), but not what min-p leaves.
        ({"top_k": 3, "top_p": 0.8}, 2),
        ({"min_p": 0.4, "top_p": 0.6}, 2),
    ],
)
def test_filters_keep_the_right_tokens_at_their_edges(filters, kept):
    assert np.flatnonzero(drawing.counts(PROBABILITIES, **filters)).tolist() == list(range(kept))


def test_ties_fall_as_in_transformers():
    def kept(**filters):
        return np.flatnonzero(drawing.counts(np.zeros(4), **filters)).tolist()

    assert (kept(top_k=2), kept(top_p=0.5), kept(temperature=0)) == ([0, 1, 2, 3], [2, 3], [0])


@given(
    seed=st.integers(0, 999),
    temperature=st.sampled_from([0.7, 1, 2]),
    top_k=st.sampled_from([0, 3, 11]),
    top_p=st.sampled_from([0.3, 0.9, 1]),
    min_p=st.sampled_from([0, 0.4]),
)
def test_draws_follow_the_filtered_distribution_across_groups(seed, **filters):
    random, logits = np.random.default_rng(seed), np.full(300, -np.inf)
    logits[random.choice(300, 20, replace=False)] = random.uniform(5, 7, 20)
    found, expected = drawing.counts(logits, **filters), drawing.filtered(logits, **filters)
    assert np.flatnonzero(found).tolist() == np.flatnonzero(expected).tolist()
    if (kept := expected > 0).sum() > 1:
        assert scipy.stats.chisquare(found[kept], expected[kept] * drawing.COUNT).pvalue > 1e-4
