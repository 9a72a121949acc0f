import jax
import numpy as np
import pytest
import reference
import tiny

import decodax

LEARNED = tiny.DECODER.override(
    {"block.norm_place": "post", "block.attention.qkv_bias": True},
    positions=decodax.LearnedPositions(offset=2),
    max_positions=16,
    embedding_scale=2,
    embedding_norm=decodax.NormConfig(kind="layer"),
    final_norm=None,
    tie_embeddings=True,
    output_scale=0.5,
    logit_bias=True,
)
CONFIGS = [tiny.DECODER, tiny.DECODER.override(positions=tiny.RELATIVE), LEARNED]


@pytest.mark.parametrize("config", CONFIGS)
def test_a_full_pass_and_every_way_of_feeding_match_numpy(config):
    model, ids = tiny.model(config), tiny.ids(1, 7)
    expected = reference.decoder(model, ids[0])
    np.testing.assert_allclose(tiny.full_pass(model, ids)[0], expected, atol=2e-5)
    for cuts in ([], [3], range(1, 7)):
        states, logits = model.init_states(batch_size=1, max_sequence_length=16), []
        for piece in np.split(ids, cuts, axis=1):
            states, found = model.extend_step(states, piece)
            logits.append(found[0])
        np.testing.assert_allclose(np.concatenate(logits), expected, atol=2e-5)
    states = model.prefill_states(ids[:, :6], max_sequence_length=16)
    np.testing.assert_allclose(model.extend_step(states, ids[:, 6:])[1][0], expected[6:], atol=2e-5)


def test_each_row_has_its_own_time_step_and_junk_under_padding_is_harmless():
    model, ids = tiny.model(), tiny.ids(2, 6)
    junk = np.where(np.arange(6) < [[2], [5]], ids, -100)
    states, logits = model.extend_step(model.init_states(2, 16), junk, lengths=[2, 5])
    assert states.time_step.tolist() == [2, 5]
    assert np.isfinite(logits).all()
    _, logits = model.extend_step(states, ids[[0, 1], [2, 5]][:, None])
    np.testing.assert_allclose(logits[0, 0], reference.decoder(model, ids[0])[2], atol=2e-5)
    np.testing.assert_allclose(logits[1, 0], reference.decoder(model, ids[1])[5], atol=2e-5)


def test_lowering_the_time_step_rolls_a_row_back():
    model, ids = tiny.model(), tiny.ids(1, 7)
    states = model.prefill_states(np.concatenate([ids[:, :3], 31 - ids[:, 3:6]], 1), max_sequence_length=16)
    _, logits = model.extend_step(states.replace(time_step=states.time_step - 3), ids[:, 3:])
    np.testing.assert_allclose(logits[0], reference.decoder(model, ids[0])[3:], atol=2e-5)


@pytest.mark.parametrize("width", [6, 300])
def test_prefill_computes_no_logits(width):
    model = tiny.model(tiny.DECODER.override(vocab_size=977))
    prefill = jax.jit(lambda model, ids: model.prefill_states(ids, max_sequence_length=300), keep_unused=True)
    lines = prefill.lower(model, tiny.ids(1, width)).as_text().splitlines()
    products = [line for line in lines if "decodax_float_projection" in line]
    assert products
    assert not [line for line in products if "977" in line]


@pytest.mark.parametrize(
    ("ids", "message"),
    [([[0.5]], "integers"), ([[3], [32]], "row 1 .* 32"), ([[-100]], "row 0 .* -100"), ([[2**32 + 3]], "row 0")],
)
def test_a_bad_id_raises(ids, message):
    with pytest.raises(ValueError, match=message):
        tiny.model()(ids)
    with pytest.raises(ValueError, match=message):
        tiny.model().prefill_states(ids, max_sequence_length=4)


def test_under_jit_a_bad_id_spoils_only_its_row():
    logits = tiny.full_pass(tiny.model(), np.array([[3], [32], [-1]]))
    assert np.isnan(logits).all(axis=(1, 2)).tolist() == [False, True, True]


def test_a_full_cache_raises_or_under_jit_gives_nan():
    model = tiny.model()
    states, ids = model.prefill_states(tiny.ids(2, 4), lengths=[4, 2], max_sequence_length=4), tiny.ids(2, 1)
    with pytest.raises(ValueError, match="row 0 would hold 5 tokens"):
        model.extend_step(states, ids)
    logits = jax.jit(lambda states: model.extend_step(states, ids)[1])(states)
    assert np.isnan(logits).any(axis=(1, 2)).tolist() == [True, False]


@pytest.mark.parametrize(
    "path",
    ["block.dropout", "block.attention.dropout", "block.feed_forward.dropout", "embedding_dropout", "output_dropout"],
)
def test_dropout_acts_only_with_a_key_and_follows_it(path):
    model, ids = tiny.model(tiny.DECODER.override({path: 0.3}, num_layers=1)), tiny.ids(1, 7)
    first, again, other = (tiny.full_pass(model, ids, dropout_key=jax.random.key(seed)) for seed in (0, 0, 1))
    np.testing.assert_allclose(tiny.full_pass(model, ids)[0], reference.decoder(model, ids[0]), atol=2e-5)
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other).max() > 0.01


SOURCE = {"cross_attention_data": tiny.normal(3, 5, 16), "cross_attention_lengths": np.array([5, 3, 4])}
PREFIXES = [[4], [4, 5, 6, 7], list(range(3, 12))]
BEAMS = decodax.BeamSearch(num_beams=3, num_return_sequences=3, max_new_tokens=8)


@pytest.mark.parametrize("shape", [(3, 4, 16, 5), (3, 1, 16, 5), (3, 4, 1, 5)])
def test_cross_attention_biases_follow_each_rows_own_step(shape):
    model, biases, ids = tiny.model(tiny.CROSS), 3 * tiny.normal(*shape), tiny.ids(3, 16)
    options = SOURCE | {"cross_attention_logit_biases": biases}
    expected = reference.decoder(
        model, ids[1], source=SOURCE["cross_attention_data"][1, :3], source_bias=biases[1, :, :, :3]
    )
    np.testing.assert_allclose(tiny.full_pass(model, ids, **options)[1], expected, atol=2e-5)
    hyps = tiny.search(model, PREFIXES, BEAMS, **options)
    tiny.assert_rescored(hyps, PREFIXES, lambda ids: tiny.full_pass(model, ids, **options))


def test_a_short_bias_table_raises_or_under_jit_ends_the_row():
    model, options = tiny.model(tiny.CROSS), SOURCE | {"cross_attention_logit_biases": tiny.normal(3, 4, 3, 5)}
    with pytest.raises(ValueError, match="needs 8 rows of cross_attention_logit_biases, which has 3"):
        tiny.search(model, [[4]] * 3, BEAMS, **options)
    with pytest.raises(ValueError, match="3 rows for 8 tokens"):
        model(tiny.ids(3, 8), **options)

    @jax.jit
    def compiled(model, prefix, lengths, options):
        cache = model.prefill_states(prefix, lengths=lengths - 1, max_sequence_length=32, **options)
        return decodax.beam_search(decodax.make_tokens_to_scores(model), cache, prefix, lengths=lengths, config=BEAMS)

    hyps = compiled(model, *decodax.pad_prefixes([[4], [4, 5, 6], [4, 5, 6, 7]]), options)
    assert hyps.lengths[:, 0].tolist() == [3, 1, 0]
    assert hyps.finish_reason[:, 0].tolist() == ["context"] * 3


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (tiny.DECODER, SOURCE, "no cross-attention"),
        (tiny.CROSS, {}, "needs cross_attention_data"),
        (
            tiny.CROSS,
            SOURCE | {"cross_attention_logit_biases": np.zeros((3, 2, 1, 5))},
            r"\[3, 4 or 1, target or 1, 5\]",
        ),
        (tiny.CROSS, SOURCE | {"cross_attention_lengths": [6, 1, 1]}, "width of 5"),
    ],
)
def test_cross_attention_inputs_must_fit_the_decoder(config, options, message):
    with pytest.raises(ValueError, match=message):
        tiny.model(config).init_states(3, 8, **options)
