import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import decodax

TABLE = tiny.normal(8, 8)


class Sums:
    """Its logits are the running sum of its tokens' rows. `flaw` breaks one way of feeding it."""

    def __init__(self, flaw=None):
        self.flaw = flaw

    def __call__(self, ids):
        return np.cumsum(TABLE[ids], axis=1) * (1 + (self.flaw == "batch" and len(ids) == 1))

    def init_states(self, batch_size, max_sequence_length):
        return jnp.zeros((batch_size, 8)), jnp.zeros(batch_size)

    def prefill_states(self, ids, lengths, max_sequence_length):
        held = np.full(len(ids), lengths.max()) if self.flaw == "padding" else lengths
        return jnp.asarray(self(ids)[np.arange(len(ids)), held - 1]), jnp.asarray(lengths)

    def extend_step(self, states, ids):
        sums, step = states[0] + TABLE[ids[:, 0]], states[1]
        return (sums, step + 1), (sums + (self.flaw == "late") * (step >= 7)[:, None])[:, None]


def test_sound_decoders_pass():
    assert decodax.check_decoder(Sums(), vocab_size=8) is None
    assert decodax.check_decoder(tiny.model(tiny.CROSS), cross_attention_data=tiny.normal(2, 5, 16)) is None


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("late", "stepping first differs .* position 7 of row 0"),
        ("padding", "after a prefill .* position 4 of row 2"),
        ("batch", "each row alone .* position 0"),
    ],
)
def test_a_flaw_is_named_with_its_first_position(flaw, message):
    with pytest.raises(decodax.DecoderMismatch, match=message):
        decodax.check_decoder(Sums(flaw), vocab_size=8)
