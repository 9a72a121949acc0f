import dataclasses

import numpy as np
import own_layer
import pytest
import reference
import tiny

import decodax


@pytest.mark.parametrize("norm_place", ["pre", "post"])
def test_a_block_matches_numpy(norm_place):
    block = tiny.model(tiny.CROSS.override({"block.norm_place": norm_place, "block.norm.kind": "layer"})).blocks[0]
    x, source = tiny.normal(1, 5, 16), tiny.normal(1, 3, 16, seed=1)
    context = decodax.LayerContext(tokens=decodax.Tokens.of(1, 5), source=decodax.Tokens.of(1, 3), source_data=source)
    expected = reference.block(block, x[0], np.tri(5, dtype=bool), source=source[0])
    np.testing.assert_allclose(tiny.full_pass(block, x, None, context)[0][0], expected, atol=1e-5)


@pytest.mark.parametrize("place", ["attention", "feed_forward"])
def test_a_users_layer_decodes_with_its_own_state(place):
    model = tiny.model(tiny.DECODER.override({f"block.{place}": own_layer.RunningMeanConfig()}))
    prefixes = [[5, 6], [7, 8, 9, 10]]
    hyps = tiny.search(model, prefixes, decodax.BeamSearch(num_beams=3, num_return_sequences=3, max_new_tokens=6))
    tiny.assert_rescored(hyps, prefixes, lambda ids: tiny.full_pass(model, ids))


def test_a_config_with_no_builder_says_how_to_add_one():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Unknown(decodax.Config):
        pass

    with pytest.raises(TypeError, match=r"build_layer\.register"):
        decodax.build(tiny.DECODER.override({"block.attention": Unknown()}))
