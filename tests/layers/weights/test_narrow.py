import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import decodax
from decodax.layers.weights.narrow import exact_copy


def types_of(model):
    return {leaf.dtype.name for leaf in jax.tree.leaves(model)}


@pytest.mark.parametrize(
    ("last", "expected"), [(2.0**100, "bfloat16"), (1 + 2.0**-10, "float16"), (1 + 2.0**-11, None), (1e-45, None)]
)
def test_one_value_decides_which_type_holds_a_matrix(last, expected):
    wide = np.ones((50, 100), np.float32)
    wide[-1, -1] = last
    copy = exact_copy(jnp.asarray(wide))
    assert (None if copy is None else copy.dtype.name) == expected


@pytest.mark.parametrize(("dtype", "stored"), [("bfloat16", "float32"), ("float16", "float16")])
def test_a_checkpoint_decodes_from_16_bits_and_is_float32_to_its_user(dtype, stored, tmp_path):
    model = jax.tree.map(lambda leaf: leaf.astype(dtype).astype("float32"), tiny.model())
    decodax.Generator(jax.tree.map(lambda leaf: leaf.astype(stored), model)).save(tmp_path)
    generator = decodax.load(tmp_path)
    assert generator.decoding_model.head.get_value().values.dtype == dtype

    search = decodax.BeamSearch(num_beams=2, max_new_tokens=5)
    [[found]] = generator.generate([[5, 6]], search)
    expected = tiny.search(model, [[5, 6]], search)
    np.testing.assert_allclose(found.token_log_probs, expected.token_log_probs[0, 0], atol=2e-6)

    assert types_of(generator.model) == {"float32"}
    jax.tree.map(np.testing.assert_array_equal, generator.model, model)
    assert generator.decoding_model.head.get_value().values.dtype == dtype
    with decodax.plain_jax():
        assert types_of(generator.decoding_model) == {"float32"}

    trained = generator.model.head.get_value() + 1e-5
    generator.model.head.set_value(trained)
    assert generator.decoding_model.head.get_value() is trained
