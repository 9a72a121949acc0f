import jax
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import decodax
from decodax.decoding.planning import make_plan

EOS, NO_TIMESTAMPS, ZERO, VOCAB, WIDTH = 4, 6, 7, 16, 12
_, SETTINGS = make_plan([decodax.Greedy()])
RULES = decodax.TimestampRules(no_timestamps_token_id=NO_TIMESTAMPS, eos_token_id=EOS, max_initial_timestamp_index=2)


@jax.jit
def processed(scores, tokens, prefix_length, step):
    context = decodax.Context(tokens, prefix_length, step, live=step >= 0, settings=SETTINGS)
    return decodax.build_processor(RULES).update(scores, (), context)[0]


def allowed(prefix, generated, scores):
    tokens = np.array([[*prefix, *generated, *[VOCAB - 1] * WIDTH][:WIDTH]], np.int32)
    found = processed(scores[None], tokens, np.array([len(prefix)], np.int32), np.array([len(generated)], np.int32))[0]
    kept = np.flatnonzero(found > -np.inf)
    np.testing.assert_array_equal(np.asarray(found)[kept], scores[kept])
    return kept.tolist()


TEXT_FIRST = np.where(np.arange(VOCAB) < ZERO, 0, -9).astype(np.float32)


@pytest.mark.parametrize(
    ("generated", "expected"),
    [
        ([], [7, 8, 9]),
        ([8], [0, 1, 2, 3, 4, 5]),
        ([8, 1], [0, 1, 2, 3, 4, 5, *range(9, 16)]),
        ([8, 1, 12], [4, 5, 12, 13, 14, 15]),
        ([8, 1, 12, 12], [0, 1, 2, 3, 4, 5]),
        ([8, 1, 12, 15, 1], [0, 1, 2, 3, 4, 5]),
    ],
)
def test_text_stands_between_timestamps_that_go_forward_whatever_the_prefix_holds(generated, expected):
    assert allowed([14, 5], generated, TEXT_FIRST) == expected


@given(st.integers(0, 1000))
def test_a_timestamp_is_due_once_all_of_them_together_are_likelier_than_any_text(seed):
    scores = 2 * tiny.normal(VOCAB, seed=seed)
    is_due = np.exp(scores[13:]).sum() > np.exp(scores[:NO_TIMESTAMPS]).max()
    assert allowed([5], [12, 1], scores) == [*range(0 if is_due else NO_TIMESTAMPS), 13, 14, 15]


def test_a_row_that_asks_for_no_timestamps_is_left_alone():
    assert allowed([5, NO_TIMESTAMPS], [], -TEXT_FIRST) == list(range(VOCAB))
