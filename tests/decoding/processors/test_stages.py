import jax
import numpy as np
import pytest
import scripted

import decodax

BOOST = decodax.stateless(lambda scores, context: scores.at[:, 1].add(np.log(3)))
UNBAN = decodax.stateless(lambda scores, context: scores.at[:, 2].set(9.0))


@pytest.mark.parametrize(("processor", "share"), [(BOOST, 9 / 10), (decodax.after_temperature(BOOST), 3 / 4)])
def test_a_processor_acts_before_or_after_the_temperature(processor, share):
    config = decodax.Sampling(temperature=0.5, max_new_tokens=1, num_return_sequences=4000, processors=[processor])
    hyps = scripted.search(np.zeros((1, 2, 2), np.float32), config, key=jax.random.key(0))
    assert hyps.tokens.mean() == pytest.approx(share, abs=0.025)


@pytest.mark.parametrize("kind", [decodax.Greedy, decodax.BeamSearch])
def test_a_late_processor_lifts_no_ban_and_needs_no_temperature(kind):
    late = [decodax.after_temperature(UNBAN), decodax.after_temperature(BOOST)]
    hyps = scripted.search(
        np.zeros((2, 3, 3), np.float32), kind(max_new_tokens=2, suppress_tokens=[2], processors=late)
    )
    assert scripted.sequences(hyps) == [[1, 1]]


def test_a_chain_cannot_reach_across_the_temperature():
    with pytest.raises(ValueError, match="across the temperature"):
        decodax.chain(BOOST, decodax.after_temperature(BOOST))
