import dataclasses

import jax
import numpy as np
import pytest
import reference
import scipy.special
import tiny

import decodax
from decodax.decoding.metrics import measure


def moments(logits):
    probs = scipy.special.softmax(logits[logits > -np.inf])
    entropy = -(probs * np.log2(probs)).sum()
    return entropy, (probs * np.log2(probs) ** 2).sum() - entropy**2


def expected_metrics(logits, scores):
    """From one position's logits [vocab] and attention scores [layers, heads, keys]."""
    entropy, varentropy = np.moveaxis(np.apply_along_axis(moments, 2, scores), 2, 0)
    weights, most = scipy.special.softmax(scores, axis=2), np.log2(np.maximum((scores > -np.inf).sum(2), 2))
    disagreement = [np.mean([np.abs(head - layer.mean(0)).sum() / 2 for head in layer]) for layer in weights]
    strength = [np.abs(layer[layer > -np.inf]).mean() for layer in scores]
    return *moments(logits), entropy, varentropy, entropy / most, varentropy / most**2, disagreement, strength


def full_pass(model, ids, monkeypatch, **options):
    """The logits, and the scores of self- and cross-attention as [position, layers, heads, keys]."""
    seen, attend = [], reference.softmax_attention

    def spy(logits, shown, values):
        seen.append((shown is True, np.where(shown, logits, -np.inf)))
        return attend(logits, shown, values)

    with monkeypatch.context() as patch:
        patch.setattr(reference, "softmax_attention", spy)
        logits = reference.decoder(model, np.array(ids), **options)
    kinds = [np.array([scores for cross, scores in seen if cross == wanted]) for wanted in (False, True)]
    return logits, *(scores.reshape(2, 4, len(ids), -1).transpose(2, 0, 1, 3) for scores in kinds)


@pytest.mark.parametrize(
    ("config", "size"),
    [
        (decodax.Greedy(max_new_tokens=5), 8),
        (decodax.Sampling(num_return_sequences=4, max_new_tokens=70), 150),
        (decodax.BeamSearch(num_beams=3, num_return_sequences=3, max_new_tokens=50), 150),
    ],
)
def test_metrics_and_weights_equal_numpys_whatever_the_cache_size_padding_and_batch(config, size, monkeypatch):
    model, prefixes, data = tiny.model(tiny.CROSS), [[5], [6, 7, 8]], tiny.normal(2, 4, 16)
    config = config.override(output_metrics=True, output_attentions=True, eos_token_id=[1, 2])
    options = {"cross_attention_data": data, "cross_attention_lengths": np.array([4, 2])}
    hyps = tiny.search(model, prefixes, config, width=size // 2, max_sequence_length=size, **options)
    for row, rank in np.ndindex(hyps.lengths.shape):
        length, start, source = hyps.lengths[row, rank], len(prefixes[row]) - 1, data[row, : (4, 2)[row]]
        ids = [*prefixes[row], *hyps.tokens[row, rank, : length - 1]]
        logits, own, cross = (part[start:] for part in full_pass(model, ids, monkeypatch, source=source))
        columns = zip(*map(expected_metrics, logits, own), strict=True)
        for field, expected in zip(dataclasses.fields(hyps.metrics), columns, strict=True):
            found = getattr(hyps.metrics, field.name)[row, rank]
            np.testing.assert_allclose(found[:length], expected, atol=1e-4, err_msg=field.name)
            assert not found[length:].any()
        for found, scores in ((hyps.attentions, own), (hyps.cross_attentions, cross)):
            expected = np.zeros(found.shape[2:])
            expected[:length, :, :, : scores.shape[3]] = scipy.special.softmax(scores, axis=3)
            np.testing.assert_allclose(found[row, rank], expected, atol=1e-5)


@pytest.mark.parametrize("size", [8, 4096])
def test_four_equal_keys_give_two_bits_in_any_cache(size):
    model = jax.tree.map(
        np.zeros_like, tiny.model(tiny.DECODER.override(layer_masks=[decodax.Causal(), decodax.SlidingWindow(size=2)]))
    )
    config = decodax.Greedy(max_new_tokens=1, output_metrics=True)
    metrics = tiny.search(model, [[3, 4, 5, 6]], config, max_sequence_length=size).metrics
    assert metrics.attention_entropy[0, 0, 0].tolist() == [[2.0] * 4, [1.0] * 4]
    assert (metrics.normalized_attention_entropy == 1).all()
    assert not metrics.attention_varentropy.any() and not metrics.head_disagreement.any()


def test_banned_tokens_and_queries_that_see_nothing_give_finite_metrics():
    log_probs = np.array([[np.log(0.5), -np.inf, np.log(0.25), np.log(0.25)]], np.float32)
    metrics = measure(*jax.device_put((log_probs, np.full((1, 1, 2, 3), -np.inf, np.float32))))
    np.testing.assert_allclose(np.concatenate([metrics.entropy, metrics.varentropy]), [1.5, 0.25], rtol=1e-6)
    assert not any(leaf.any() for leaf in jax.tree.leaves(metrics)[2:])


def test_a_model_that_shows_no_attention_has_token_metrics_only():
    def run(**options):
        config = decodax.Greedy(max_new_tokens=1, **options)
        return decodax.greedy_search(lambda ids, cache: (np.zeros((1, 8)), cache), (), [[0]], config=config)

    assert run().metrics is None
    assert [leaf.item() for leaf in jax.tree.leaves(run(output_metrics=True).metrics)] == pytest.approx([3, 0])
    with pytest.raises(ValueError, match="attention_logits"):
        run(output_attentions=True)
