import jax
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import decodax
from decodax.layers.attention.biases import DenseBias, RelativeBias
from decodax.layers.attention.dense import Keys, Pattern, Queries, attend_densely
from decodax.layers.kernels.cpu.paged import attend_paged


@pytest.mark.parametrize(("batch", "bias"), [(2, "relative"), (9, "dense"), (20, "relative")])
@given(seed=st.integers(0, 999))
def test_paged_equals_dense_and_keeps_a_nan_in_its_row(batch, bias, seed):
    random, source = np.random.default_rng(seed), 150
    real = (np.arange(source) < random.integers(0, source + 30, (batch, 1))) & (random.random((batch, source)) < 0.8)
    tokens = decodax.Tokens(random.integers(0, 20, (batch, source)), real.astype(np.int32))
    keys = Keys(*tiny.normal(2, batch, 2, source, 4), tokens, random.random((batch, 3, source)) < 0.5)
    queries = Queries(tiny.normal(batch, 2, 2, 3, 4, seed=1), decodax.Tokens.of(batch, 3, offset=12))
    biases = {"relative": RelativeBias(tiny.normal(4, 9)), "dense": DenseBias(tiny.normal(batch, 4, 3, source))}
    pattern = Pattern(decodax.Causal(), biases[bias])
    expected = jax.jit(attend_densely)(queries, keys, pattern).output()
    keys.values[0] = np.nan
    if bias == "dense":
        keys = keys.replace(keys=keys.keys.swapaxes(2, 3), transposed=True)
    np.testing.assert_allclose(jax.jit(attend_paged)(queries, keys, pattern).output()[1:], expected[1:], atol=1e-5)


@pytest.mark.parametrize("longest", [30, 100])
def test_a_search_over_many_uneven_rows_agrees_with_a_full_pass(longest):
    model, prefixes = tiny.model(tiny.CROSS), [tiny.ids(1 + 9 * row, seed=row).tolist() for row in range(8)]
    options = {
        "cross_attention_data": tiny.normal(8, 100, 16),
        "cross_attention_lengths": np.linspace(longest // 2, longest, 8).astype(int),
        "cross_attention_logit_biases": tiny.normal(8, 1, 110, 100),
    }
    config = decodax.BeamSearch(max_new_tokens=40)
    hyps = tiny.search(model, prefixes, config, max_sequence_length=200, **options)
    tiny.assert_rescored(hyps, prefixes, lambda ids: tiny.full_pass(model, ids, **options))
