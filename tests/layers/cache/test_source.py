import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scripted
import tiny

import decodax

CROSS = tiny.CROSS.override(num_layers=1)
IDS = tiny.ids(2, 3)
DATA = {"cross_attention_data": tiny.normal(2, 5, 16)}


def entries():
    """Each way to pass a bias for 2 rows and 5 source tokens."""
    decoder = tiny.model(CROSS)
    whole = tiny.model(tiny.SEQ2SEQ)
    source = {"source_ids": tiny.ids(2, 5)}
    states = decoder.init_states(2, 8, **DATA)
    whole_states = whole.decoder.init_states(2, 8, **DATA)
    return [
        lambda **bias: decoder(IDS, **DATA, **bias),
        lambda **bias: decoder.init_states(2, 8, **DATA, **bias),
        lambda **bias: decoder.prefill_states(IDS, max_sequence_length=8, **DATA, **bias),
        lambda **bias: decoder.extend_step(states, IDS, **bias),
        lambda **bias: decoder.observe_step(states, IDS[:, :1], **bias),
        lambda **bias: whole(token_ids=IDS, **source, **bias),
        lambda **bias: whole.prefill_states(IDS, max_sequence_length=8, **source, **bias),
        lambda **bias: whole.extend_step(whole_states, IDS, **bias),
        lambda **bias: whole.observe_step(whole_states, IDS[:, :1], **bias),
        lambda **bias: decodax.teacher_forced_loss(whole, IDS, **source, **bias),
    ]


@pytest.mark.parametrize("dtype", [bool, np.int32, np.uint8])
def test_a_mask_passed_as_a_bias_is_refused_by_every_entry(dtype):
    for entry in entries():
        with pytest.raises(ValueError, match="mask_to_bias"):
            jax.eval_shape(entry, cross_attention_logit_biases=np.ones((2, 1, 1, 5), dtype))


def test_a_mask_turned_into_a_bias_hides_its_source_tokens():
    model = tiny.model(CROSS)
    shown = decodax.expand_padding([[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]], target_length=1)
    with pytest.raises(ValueError, match="mask_to_bias"):
        model(IDS, **DATA, cross_attention_logit_biases=shown.tolist())
    found = tiny.full_pass(model, IDS, **DATA, cross_attention_logit_biases=decodax.mask_to_bias(shown))
    expected = tiny.full_pass(model, IDS, **DATA, cross_attention_lengths=np.array([3, 4]))
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize(("shape", "table"), [((2, 4, 3, 5), (2, 1, 8, 5)), ((2, 1, 1, 5), (2, 4, 1, 5))])
def test_a_calls_own_bias_adds_to_the_table_for_that_call_only(shape, table):
    model = tiny.model(tiny.CROSS)
    ids = tiny.ids(2, 4)
    own = 3 * tiny.normal(*shape, seed=1)
    table = tiny.normal(*table, seed=2)
    whole = np.broadcast_to(table[:, :, :4], (2, 4, 4, 5)).copy()
    whole[:, :, :3] += own
    expected = tiny.full_pass(model, ids, **DATA, cross_attention_logit_biases=whole)

    states = model.init_states(2, 8, **DATA, cross_attention_logit_biases=table)
    states, first = model.extend_step(states, ids[:, :3], cross_attention_logit_biases=own)
    _, last = model.extend_step(states, ids[:, 3:])
    np.testing.assert_allclose(np.concatenate([first, last], axis=1), expected, atol=2e-5)


def test_an_observed_step_shows_its_own_bias():
    model = tiny.model(tiny.SEQ2SEQ)
    states = model.decoder.init_states(2, 8, **DATA)
    bias = tiny.normal(2, 4, 1, 5)
    *_, plain = model.observe_step(states, IDS[:, :1])
    *_, biased = model.observe_step(states, IDS[:, :1], cross_attention_logit_biases=bias)
    in_first_layer = (biased["cross_attention_logits"] - plain["cross_attention_logits"])[:, 0]
    np.testing.assert_allclose(in_first_layer, bias[:, :, 0], atol=1e-5)


SEARCHES = {
    "dense": (decodax.BeamSearch(num_beams=3, num_return_sequences=3, max_new_tokens=4), 2, 5),
    "paged": (decodax.BeamSearch(num_beams=3, num_return_sequences=3, max_new_tokens=4), 8, 200),
    "samples": (decodax.Sampling(num_return_sequences=3, max_new_tokens=4), 2, 5),
    "wide": (decodax.BeamSearch(num_beams=32, num_return_sequences=3, max_new_tokens=4), 2, 5),
}


@pytest.mark.parametrize("path", SEARCHES)
def test_each_beam_may_have_a_bias_of_its_own(path):
    config, batch, width = SEARCHES[path]
    model = tiny.model(CROSS)
    by_token = jnp.asarray(3 * tiny.normal(32, 4, width, seed=1))
    table = tiny.normal(batch, 1, 4, width, seed=2)
    # Few real tokens leave most pages of a wide source empty.
    source = {
        "cross_attention_data": tiny.normal(batch, width, 16),
        "cross_attention_lengths": 4 + np.arange(batch) % 2,
    }

    def step(token_ids, states):
        bias = by_token[token_ids].swapaxes(1, 2)
        states, logits = model.extend_step(states, token_ids, cross_attention_logit_biases=bias)
        return logits[:, 0], states

    def full_pass(ids):
        return tiny.full_pass(model, ids, **source, cross_attention_logit_biases=table + by_token[ids].swapaxes(1, 2))

    prefixes = tiny.ids(batch, 1)
    states = model.init_states(batch, 4, **source, cross_attention_logit_biases=table)
    hyps = scripted.strategy(config, jax.random.key(0))(step, states, prefixes)
    tiny.assert_rescored(jax.device_get(hyps), prefixes.tolist(), full_pass)


@pytest.mark.parametrize("shape", [(1, 4, 3, 5), (2, 2, 3, 5), (2, 4, 2, 5), (2, 4, 3, 6), (2, 5)])
def test_a_calls_own_bias_must_fit_its_tokens(shape):
    model = tiny.model(CROSS)
    with pytest.raises(ValueError, match=r"must be \[2, 4 or 1, 3 or 1, 5\]"):
        model.extend_step(model.init_states(2, 8, **DATA), IDS, cross_attention_logit_biases=np.zeros(shape))


def test_a_decoder_without_cross_attention_refuses_a_steps_bias():
    model = tiny.model()
    with pytest.raises(ValueError, match="no cross-attention"):
        model.extend_step(model.init_states(2, 8), IDS, cross_attention_logit_biases=np.zeros((2, 1, 1, 5)))
