import jax
import jax.numpy as jnp
import numpy as np
import pytest

from decodax.decoding.hypotheses import EMPTY, EOS, REASONS, Labels


def test_reasons_compare_with_their_names_inside_jit_and_read_as_strings_outside():
    reasons = Labels(jnp.array([[EOS, EMPTY]]), REASONS)
    assert jax.jit(lambda reasons: reasons[0] == "eos")(reasons).tolist() == [True, False]
    assert (reasons != "eos").tolist() == [[False, True]]
    assert reasons.tolist() == np.asarray(reasons).tolist() == [list(reasons[0])] == [["eos", "empty"]]
    with pytest.raises(ValueError, match="not one of empty, eos"):
        _ = reasons == "EOS"
