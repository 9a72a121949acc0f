import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from patterns import any_mask

import decodax
from decodax import Tokens


def seen(mask, queries, keys):
    return [set(np.flatnonzero(row).tolist()) for row in decodax.dense_mask(mask, queries, keys)[0, 0]]


def test_chunks_count_from_the_rows_first_token_whatever_is_cached():
    assert seen(decodax.Chunked(size=4), Tokens.of(1, 3, offset=6), Tokens.of(1, 9)) == [{4, 5, 6}, {4, 5, 6, 7}, {8}]


def test_a_window_shows_its_size_in_keys():
    assert seen(decodax.SlidingWindow(size=4), Tokens.of(1, 1, offset=9), Tokens.of(1, 13)) == [{6, 7, 8, 9}]


@given(any_mask)
def test_a_mask_equals_its_definition_and_keeps_within_its_declared_bounds(pair):
    mask, rule = pair
    shown = np.asarray(decodax.dense_mask(mask, Tokens.of(1, 20))[0, 0])
    assert shown.tolist() == [[bool(rule(query, key)) for key in range(20)] for query in range(20)]
    distance = np.subtract(*np.nonzero(shown))
    assert mask.lookback is None or (distance <= mask.lookback).all()
    assert mask.lookahead is None or (-distance <= mask.lookahead).all()


def test_and_takes_the_tighter_bound_and_or_the_looser():
    window, both_ways = decodax.SlidingWindow(size=5), decodax.BidirectionalWindow(size=3)
    assert ((window & both_ways).lookback, (window & both_ways).lookahead) == (2, 0)
    assert ((window | both_ways).lookback, (window | both_ways).lookahead) == (4, 2)
    assert (window | decodax.Causal()).lookback is None


def test_padding_and_segments_are_masks_too():
    tokens = Tokens.of(1, 6, segment_ids=[[1, 1, 1, 2, 2, 0]])
    assert tokens.position.tolist() == [[0, 1, 2, 0, 1, 0]]
    assert seen(decodax.KeyPadding(), tokens, tokens) == [{0, 1, 2, 3, 4}] * 6
    assert seen(decodax.SameSegment() & decodax.Causal(), tokens, tokens)[:5] == [{0}, {0, 1}, {0, 1, 2}, {3}, {3, 4}]


def test_a_segment_in_two_pieces_is_still_causal():
    tokens = Tokens.of(1, 6, segment_ids=[[2, 2, 1, 0, 2, 1]])
    assert seen(decodax.SameSegment() & decodax.Causal(), tokens, tokens) == [{0}, {0, 1}, {2}, {3}, {0, 1, 4}, {2, 5}]


def test_each_row_can_have_its_own_prefix():
    shown = decodax.dense_mask(decodax.PrefixLM(), Tokens.of(2, 4, prefix_lengths=[2, 3]))
    assert shown[:, 0].sum(-1).tolist() == [[2, 2, 3, 4], [3, 3, 3, 4]]
    with pytest.raises(ValueError, match="prefix_lengths"):
        decodax.dense_mask(decodax.PrefixLM(), Tokens.of(2, 4))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_biases_hide_keys_and_can_be_added_without_nan(dtype):
    bias = decodax.mask_to_bias(jnp.array([[True, False, True], [False, False, False]]), dtype)
    assert bias.dtype == jnp.dtype(dtype)
    weights = np.asarray(jax.nn.softmax(bias + bias), np.float32)
    assert weights[0].tolist() == [0.5, 0, 0.5]
    assert np.isfinite(weights).all()


def test_a_padding_mask_expands_over_the_queries():
    assert decodax.expand_padding([[1, 1, 0]], 2).tolist() == [[[[True, True, False]] * 2]]
    assert decodax.expand_padding([[True, False, False]]).shape == (1, 1, 3, 3)
