import jax
import numpy as np
import tiny
from both_ways import both_ways
from hypothesis import example, given, settings
from hypothesis import strategies as st

import decodax
from decodax.layers.attention.backends import attend
from decodax.layers.attention.biases import DenseBias, RelativeBias
from decodax.layers.attention.dense import Keys, Pattern, Queries

MASKS = [decodax.Causal(), decodax.Bidirectional(), decodax.SlidingWindow(size=3)]


def operands(batch, kv_heads, group, target, source, head_dim):
    """Queries and cells at random positions, some of them padding."""
    random = np.random.default_rng(source)

    def tokens(length):
        position = random.integers(0, 12, (batch, length), np.int32)
        return decodax.Tokens(position, (random.random((batch, length)) < 0.8).astype(np.int32))

    queries = Queries(tiny.normal(batch, kv_heads, group, target, head_dim) * head_dim**-0.5, tokens(target))
    keys, values = tiny.normal(2, batch, kv_heads, source, head_dim, seed=1)
    return jax.device_put((queries, Keys(keys, values, tokens(source), random.random((batch, target, source)) < 0.7)))


def attended(queries, keys, pattern):
    partial = attend(queries, [keys], pattern)
    return partial.output(), partial.log_total(), partial.logits


@settings(max_examples=12)
@example((3, 2, 3, 50, 300, 64), MASKS[0], "relative", False)
@example((1, 2, 1, 131, 70, 11), MASKS[1], "dense", True)
@given(
    st.tuples(*(st.integers(1, most) for most in (3, 3, 5, 9, 40, 21))),
    st.sampled_from(MASKS),
    st.sampled_from([None, "relative", "dense", "broadcast"]),
    st.booleans(),
)
def test_the_kernel_equals_the_reference(sizes, mask, kind, observing):
    batch, kv_heads, group, target, source, _ = sizes
    biases = {
        "relative": RelativeBias(tiny.normal(kv_heads * group, 7)),
        "dense": DenseBias(tiny.normal(batch, kv_heads * group, target, source)),
        "broadcast": DenseBias(tiny.normal(batch, 1, 1, source)),
    }
    pattern = Pattern(mask, jax.device_put(biases.get(kind)), observing=observing)
    found, expected = both_ways(attended, *operands(*sizes), pattern)
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-5), found, expected)


def test_a_nan_stays_in_its_row_and_an_empty_cell_is_never_read():
    queries, keys = operands(2, 2, 2, 3, 20, 8)
    pattern = Pattern(decodax.Bidirectional())
    expected, _, _ = attended(queries, keys, pattern)
    hidden = ~keys.tokens.real[:, None, :, None]
    spoilt = keys.replace(keys=keys.keys.at[0].set(np.nan), values=jax.numpy.where(hidden, np.nan, keys.values))
    found, _, _ = attended(queries, spoilt, pattern)
    assert hidden[1].any() and np.isnan(found[0]).any()
    np.testing.assert_array_equal(found[1], expected[1])
