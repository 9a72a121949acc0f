import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from patterns import any_mask

import decodax
from decodax import Tokens
from decodax.layers.attention.biases import DenseBias, RelativeBias
from decodax.layers.attention.blockwise import attend_blockwise
from decodax.layers.attention.dense import Keys, Pattern, Queries, attend_densely


def inputs(queries, keys):
    target, source = queries.position.shape[1], keys.position.shape[1]
    key_vectors, values = tiny.normal(2, 2, 2, source, 4, seed=1)
    return Queries(tiny.normal(2, 2, 3, target, 4), queries), Keys(key_vectors, values, keys)


def value_and_gradients(attend, queries, keys, pattern):
    def loss(vectors, key_vectors, values, bias):
        partial = attend(
            queries.replace(vectors=vectors), keys.replace(keys=key_vectors, values=values), pattern.replace(bias=bias)
        )
        # The log-total carries gradient whenever two sets of keys are merged.
        log_total = jnp.where(partial.log_total() > -1e30, partial.log_total(), 0)
        return (partial.output() * tiny.normal(*vectors.shape, seed=5)).sum() + log_total.sum() / 3, partial.output()

    return jax.jit(jax.grad(loss, (0, 1, 2, 3), has_aux=True))(queries.vectors, keys.keys, keys.values, pattern.bias)


@st.composite
def packed(draw):
    length = draw(st.integers(1, 19))
    rows = []
    for _ in range(2):
        cuts, real = draw(st.lists(st.integers(0, length), max_size=2)), draw(st.integers(0, length))
        rows.append([(index < length - real // 2) * (1 + sum(cut <= index for cut in cuts)) for index in range(length)])
    return Tokens.of(2, length, segment_ids=rows)


@settings(max_examples=20)
@given(
    pair=any_mask,
    query_tokens=packed(),
    key_tokens=st.none() | packed(),
    tile_shape=st.tuples(st.integers(2, 8), st.integers(2, 8)),
    bias=st.sampled_from([None, "relative", "dense"]),
)
def test_blockwise_equals_dense_and_numpy_in_values_and_gradients(pair, query_tokens, key_tokens, tile_shape, bias):
    (mask, rule), key_tokens = pair, key_tokens or query_tokens
    queries, keys = inputs(query_tokens, key_tokens)
    at, key_at = np.asarray(query_tokens.position)[:, :, None], np.asarray(key_tokens.position)[:, None, :]
    segment, key_segment = np.asarray(query_tokens.segment)[:, :, None], np.asarray(key_tokens.segment)[:, None, :]
    shown = np.vectorize(rule)(at, key_at) & (segment == key_segment) & (key_segment != 0)
    table, added = tiny.normal(6, 7, seed=2), np.zeros((2, 6, *shown.shape[1:]), np.float32)
    if bias:
        added = table[:, np.clip(key_at - at + 3, 0, 6)].swapaxes(0, 1)
    pattern = Pattern(mask, {None: None, "relative": RelativeBias(table), "dense": DenseBias(added)}[bias])

    dense = value_and_gradients(attend_densely, queries, keys, pattern)
    blockwise = value_and_gradients(lambda *arguments: attend_blockwise(*arguments, tile_shape), queries, keys, pattern)
    logits = np.einsum("bhgtd,bhsd->bhgts", queries.vectors.astype(float), keys.keys)
    expected = reference.softmax_attention(
        logits + added.reshape(logits.shape), shown[:, None, None], keys.values[:, :, None]
    )
    np.testing.assert_allclose(dense[1], expected, atol=1e-5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5, rtol=1e-5), blockwise, dense)


@pytest.mark.parametrize(
    ("mask", "segments", "hidden"),
    [
        (decodax.Causal(), [1] * 16, slice(12, 16)),
        (decodax.SlidingWindow(size=4), [1] * 16, slice(0, 4)),
        (decodax.Chunked(size=8), [1] * 16, slice(4, 8)),
        (decodax.PrefixLM(length=6), [1] * 16, slice(12, 16)),
        (decodax.Bidirectional(), [1] * 8 + [2] * 8, slice(4, 8)),
        (decodax.Bidirectional(), [1] * 12 + [0] * 4, slice(12, 16)),
    ],
)
def test_a_wholly_hidden_tile_is_never_read(mask, segments, hidden):
    tokens = Tokens.of(2, 16, segment_ids=[segments] * 2)
    queries, keys = inputs(tokens, tokens)
    keys.values[:, :, hidden] = np.nan  # Even a weight of 0 would pass this on.
    found = jax.jit(lambda *arguments: attend_blockwise(*arguments, (4, 4)).output())(queries, keys, Pattern(mask))
    assert np.isfinite(found[:, :, :, 8:12]).all()


def test_the_backward_pass_drops_the_weights_that_the_forward_pass_dropped():
    queries, keys = inputs(Tokens.of(2, 10), Tokens.of(2, 10))
    pattern = Pattern(decodax.Causal(), None, 0.4, jax.random.key(0))

    @jax.jit
    def loss(key_vectors):
        return attend_blockwise(queries, keys.replace(keys=key_vectors), pattern, (4, 4)).output().sum()

    direction = tiny.normal(*keys.keys.shape, seed=3)
    slope = (loss(keys.keys + 0.003 * direction) - loss(keys.keys - 0.003 * direction)) / 0.006
    assert float((jax.grad(loss)(keys.keys) * direction).sum()) == pytest.approx(float(slope), rel=2e-3)
    whole = attend_densely(queries, keys, Pattern(decodax.Causal())).output()
    assert abs(attend_blockwise(queries, keys, pattern, (4, 4)).output() - whole).mean() > 0.1
