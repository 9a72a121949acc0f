import re

import equinox as eqx
import foreign
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scripted
import tiny

import decodax

ALL = [foreign.linen, foreign.scanned, foreign.recurrent, foreign.attending]
INPUTS = [tiny.ids(length, seed=seed).tolist() for seed, length in enumerate((3, 35, 1, 3, 35))]
SEARCH = decodax.BeamSearch(num_beams=3, num_return_sequences=2, max_new_tokens=8, eos_token_id=range(1, 5))


@pytest.fixture(autouse=True)
def as_users_write_models():
    with jax.numpy_rank_promotion("allow"):
        yield


def assert_own_log_probs(made, inputs, results):
    for item, ranked in zip(inputs, results, strict=True):
        for result in ranked:
            expected = foreign.log_probs(made, item, result.tokens)[np.arange(len(result.tokens)), result.tokens]
            assert result.tokens
            np.testing.assert_allclose(result.token_log_probs, expected, atol=2e-5)


@pytest.mark.parametrize("make", ALL)
def test_unequal_prompts_in_refilled_slots_get_the_full_passes_beams_and_new_weights_compile_nothing(make, caplog):
    made = make()
    results = decodax.Generator(made.model).generate(INPUTS, SEARCH, slots=2)
    assert_own_log_probs(made, INPUTS, results)
    for item, ranked in zip(INPUTS, results, strict=True):
        expected = scripted.beam_by_lists(
            lambda tokens, item=item: foreign.log_probs(made, item, [*tokens, 0])[-1].tolist(),
            3,
            8,
            range(1, 5),
            1,
            False,
        )
        assert [result.tokens for result in ranked] == [tokens for _, tokens in expected[:2]]

    evaluate = decodax.Evaluator(None, INPUTS, [r[0].tokens for r in results], SEARCH, metrics="exact_match", slots=2)
    assert evaluate(made.model)["exact_match"] == 100
    other = jax.tree.map(lambda leaf: jnp.roll(leaf, 1) if eqx.is_array(leaf) else leaf, made.model.params)
    with jax.log_compiles():
        caplog.clear()
        assert evaluate(made.model.replace(params=other))["exact_match"] < 100
    assert not [record for record in caplog.records if record.getMessage().startswith("Compiling")]


@pytest.mark.parametrize("make", ALL)
def test_check_decoder_passes_a_sound_model(make):
    assert decodax.check_decoder(make().model, full_pass=make().full_pass) is None


def test_check_decoder_names_a_step_that_forgets_and_an_encoder_that_sees_padding():
    made = foreign.recurrent()
    forgetful = made.model.replace(step=lambda *given: (made.model.step(*given)[0], given[3]))
    with pytest.raises(decodax.DecoderMismatch, match=r"stepping first differs .* position 1"):
        decodax.check_decoder(forgetful, full_pass=made.full_pass)
    made = foreign.linen()
    leaky = made.model.replace(encode=lambda params, source, _: made.model.encode(params, source, len(source)))
    with pytest.raises(decodax.DecoderMismatch, match="position 0"):
        decodax.check_decoder(leaky, full_pass=made.full_pass)


def test_sampling_constraints_scoring_and_streams_take_one():
    made = foreign.linen()
    generator = decodax.Generator(made.model, tiny.tokenizer(), defaults={"eos_token_id": 1, "max_new_tokens": 6})
    options = {"do_sample": True, "seed": 0, "num_return_sequences": 3, "constraint": decodax.Regex("w1[0-9]( w[45])+")}
    samples = generator.generate(INPUTS[:3], **options)
    assert_own_log_probs(made, INPUTS[:3], samples)
    assert all(re.fullmatch("w1[0-9]( w[45])+", result.text) for ranked in samples for result in ranked)
    assert_own_log_probs(made, INPUTS[:3], generator.score(INPUTS[:3], [[[7, 8, 9], [4]]] * 3))
    stream = generator.stream(INPUTS[0])
    assert "".join(stream) == stream.results[0].text
    assert_own_log_probs(made, INPUTS[:1], [stream.results])


def test_a_source_may_be_float_features_and_positions_run_out():
    def encode(params, features, length):
        return jnp.where(jnp.arange(len(features))[:, None] < length, features, 0).sum(axis=0)

    model = decodax.StepModel(
        params=None,
        encode=encode,
        init=lambda *_: 0,
        step=lambda params, total, token, count: (jnp.roll(total, count), count + 1),
        vocab_size=4,
        max_positions=3,
        max_source_positions=5,
    )
    features = [np.float32([[0, 1, 0, 0]] * 5), np.float32([[0, 0, 0, 1]])]
    results = decodax.Generator(model).generate(features)
    assert [(one.tokens, one.finish_reason) for [one] in results] == [([1, 2, 3], "context"), ([3, 0, 1], "context")]
    with pytest.raises(ValueError, match="input 0 has 6 rows, but the model has 5 positions"):
        decodax.Generator(model).generate(np.zeros((6, 4)))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"vocab_size": 31}, {}, r"step must return \(scores \[31\], cache\)"),
        ({}, {"prompt_lookup_num_tokens": 2}, "cannot"),
        ({}, {"output_attentions": True}, "shows its attention"),
    ],
)
def test_what_its_functions_cannot_do_is_refused(changes, options, message):
    with pytest.raises(ValueError, match=message):
        decodax.Generator(foreign.recurrent().model.replace(**changes)).generate([[5]], max_new_tokens=2, **options)


def test_a_bare_module_is_pointed_to_step_model():
    with pytest.raises(TypeError, match=r"decodax\.StepModel"):
        decodax.Generator(foreign.recurrent().model.params)
