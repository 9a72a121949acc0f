import families
import jax
import numpy as np
import optax
import pytest
import tiny

import decodax

MODEL = tiny.model(families.WHISPER)


def test_padding_changes_nothing():
    frames = tiny.normal(1, 9, 8)
    padded = np.pad(frames, ((0, 0), (0, 7), (0, 0)), constant_values=np.nan)
    found = tiny.full_pass(MODEL, padded, tiny.ids(1, 4), source_lengths=np.array([9]))
    np.testing.assert_allclose(found, tiny.full_pass(MODEL, frames, tiny.ids(1, 4)), atol=1e-5)


@pytest.mark.parametrize("source", [tiny.normal(1, 8, 200), tiny.normal(1, 202, 8), tiny.ids(1, 9)])
def test_a_source_of_another_shape_is_refused(source):
    with pytest.raises(ValueError, match=r"floats \[batch, up to 200 frames, 8\]"):
        MODEL.encode(source)


def test_training_teaches_it_to_tell_two_sounds_apart():
    frames, targets = tiny.normal(2, 10, 8), np.array([[3], [4]])
    optimizer = optax.adam(0.02)

    @jax.jit
    def step(model, state):
        loss, gradient = jax.value_and_grad(decodax.teacher_forced_loss)(model, targets, source_ids=frames)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(model, updates), state, loss

    model, state = MODEL, optimizer.init(MODEL)
    for _ in range(60):
        model, state, loss = step(model, state)
    # Without the sound, it could do no better than a coin.
    assert loss < 0.2 * np.log(2)
    assert not np.allclose(model.encoder.first_convolution.weight[...], MODEL.encoder.first_convolution.weight[...])
