import jax
import numpy as np
import optax
import pytest
import tiny

import decodax
from decodax.configs import presets

SOURCES, TARGETS = [[5, 6, 7], [8, 9]], [[10, 11], [12, 13, 14, 1]]
loss_of = jax.jit(decodax.teacher_forced_loss, static_argnames="label_smoothing")


def test_each_segment_starts_from_the_start_token_even_if_its_tokens_stand_apart():
    assert decodax.shift_targets([[5, 6, 7]], 2).tolist() == [[2, 5, 6]]
    assert decodax.shift_targets([[5, 6, 7, 8, 9]], 2, [[1, 1, 2, 2, 1]]).tolist() == [[2, 5, 2, 7, 6]]


def by_optax(logits, targets, smoothing):
    return optax.softmax_cross_entropy(logits, optax.smooth_labels(np.eye(32)[targets], smoothing))


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_padded_and_packed_rows_give_the_mean_over_each_example_alone(smoothing):
    model = tiny.model(tiny.SEQ2SEQ)
    alone = [
        by_optax(tiny.full_pass(model, np.array([source]), np.array([[0, *target[:-1]]]))[0], target, smoothing)
        for source, target in zip(SOURCES, TARGETS, strict=True)
    ]
    (source, source_lengths), (target, lengths) = map(decodax.pad_prefixes, (SOURCES, TARGETS))
    padded = {"target_ids": target, "lengths": lengths, "source_ids": source, "source_lengths": source_lengths}
    packed = {"target_ids": [[10, 11, 12, 13, 14, 1, -100]], "segment_ids": [[1, 1, 2, 2, 2, 2, 0]]}
    packed |= {"source_ids": [[5, 6, 7, 8, 9]], "source_segment_ids": [[1, 1, 1, 2, 2]]}
    for batch in (padded, {name: np.array(value) for name, value in packed.items()}):
        assert loss_of(model, **batch, label_smoothing=smoothing) == pytest.approx(np.concatenate(alone).mean(), 1e-5)


def test_a_decoder_predicts_all_but_each_segments_first_token_under_the_weights():
    model = tiny.model()
    alone = [by_optax(tiny.full_pass(model, np.array([row]))[0, :-1], row[1:], 0) for row in TARGETS]
    ids, segments = np.array([[10, 11, 12, 13, 14, 1, 0]]), np.array([[1, 1, 2, 2, 2, 2, 0]])
    found = loss_of(model, ids, segment_ids=segments, weights=np.array([[9, 1, 9, 0, 2, 1, 9]]))
    assert found == pytest.approx(np.average(np.concatenate(alone), weights=[1, 0, 2, 1]), 1e-5)


def test_a_bad_target_raises_or_gives_nan_and_no_target_gives_zero():
    model, ids = tiny.model(tiny.SEQ2SEQ), np.array([[5, -100]])
    with pytest.raises(ValueError, match="target -100"):
        decodax.teacher_forced_loss(model, ids, source_ids=[[5]])
    assert np.isnan(loss_of(model, ids, source_ids=np.array([[5]])))
    assert loss_of(model, ids, source_ids=np.array([[5]]), lengths=np.array([0])) == 0


@pytest.mark.parametrize("name", ["T5", "BART", "GPT2", "LLAMA", "MISTRAL", "QWEN2", "QWEN3"])
def test_every_preset_starts_near_chance_with_attention_unsaturated(name):
    preset = getattr(presets, name)
    sizes = {"vocab_size": 256, "dim": 64, "num_layers": 3, "num_heads": 4, "block.feed_forward.hidden_dim": 128}
    sizes["block.attention.num_kv_heads"] = 2
    if seq2seq := isinstance(preset, decodax.EncoderDecoderConfig):
        sizes = {f"{stack}.{path}": size for stack in ("encoder", "decoder") for path, size in sizes.items()}
    model = decodax.build(preset.override(sizes))
    ids = np.random.default_rng(0).integers(0, 256, (8, 16))
    # Logits of unit variance cost half a nat more than chance.
    assert abs(loss_of(model, ids, **({"source_ids": ids} if seq2seq else {})) - np.log(256) - 0.5) < 0.6
    [[result]] = decodax.Generator(model).generate(ids[0], max_new_tokens=8, output_metrics=True)
    assert 0.3 < result.metrics.attention_strength.mean() < 1.5


@pytest.mark.parametrize("weights", [[0.3, -0.1, -0.2], [-1.0, -2.0, -0.5], [1.0, -1.0, 0.0]])
@pytest.mark.parametrize("config", [tiny.DECODER, tiny.SEQ2SEQ])
def test_signed_weights_are_divided_by_the_sum_of_their_magnitudes(config, weights):
    model = tiny.model(config)
    ids = tiny.ids(3, 4)
    weights = np.array(weights)[:, None]
    if config is tiny.SEQ2SEQ:
        losses = by_optax(tiny.full_pass(model, ids, np.pad(ids[:, :-1], ((0, 0), (1, 0)))), ids, 0)
        found = loss_of(model, ids, source_ids=ids, weights=weights)
    else:
        losses = by_optax(tiny.full_pass(model, ids)[:, :-1], ids[:, 1:], 0)
        found = loss_of(model, ids, weights=weights)
    assert found == pytest.approx((weights * np.asarray(losses)).mean(axis=1).sum() / np.abs(weights).sum(), abs=1e-5)


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_weights_that_are_not_by_row_and_position_are_refused(shape):
    with pytest.raises(ValueError, match=r"weights must be \[3 or 1, 3 or 1\]"):
        decodax.teacher_forced_loss(tiny.model(), tiny.ids(3, 3), weights=np.ones(shape))
