import jax
import numpy as np
import pytest
import tiny

import decodax
from decodax.decoding.cache import fork
from decodax.layers.kernels import platform

WINDOWED = tiny.DECODER.override(layer_masks=[decodax.SlidingWindow(size=4), decodax.Causal()], positions=tiny.RELATIVE)
PREFIXES = [[5, 6], [7, 8, 9, 10, 11, 12]]


@pytest.mark.parametrize("config", [tiny.DECODER, WINDOWED])
def test_wide_beams_have_the_log_probs_and_attention_of_a_pass_without_them(config):
    model = tiny.model(config)
    search = decodax.BeamSearch(
        num_beams=platform.cpu().wide_beams, num_return_sequences=6, max_new_tokens=13, output_attentions=True
    )
    hyps = tiny.search(model, PREFIXES, search)
    tiny.assert_rescored(hyps, PREFIXES, lambda ids: tiny.full_pass(model, ids))
    whole = [PREFIXES[1] + hyps.tokens[1, 5, :-1].tolist()]
    last = tiny.search(model, whole, decodax.Greedy(max_new_tokens=1, output_attentions=True))
    np.testing.assert_allclose(hyps.attentions[1, 5, -1], last.attentions[0, 0, 0], atol=1e-5)


def test_a_wide_caches_size_is_linear_in_its_beams():
    states = tiny.model().init_states(1, 32, prompt_capacity=0)

    def size(beams):
        forked = jax.eval_shape(lambda: fork(states, 1, beams, 16))
        return sum(leaf.size for leaf in jax.tree.leaves(forked))

    assert size(256) <= 4 * size(64)
