import jax
import numpy as np
import own_layer
import pytest
import tiny

import decodax
from decodax.decoding import forced

PREFIXES, TOKENS = [[5], [6, 7, 8, 9, 10, 11]], tiny.ids(2, 3, 100)
COUNTS = np.array([[100, 0, 43], [1, 85, 7]])


def score(model, tokens=TOKENS, counts=COUNTS, size=128, **options):
    prefix, lengths = decodax.pad_prefixes(PREFIXES)
    cache = model.prefill_states(prefix, lengths=lengths - 1, max_sequence_length=size, **options)
    return decodax.score(model, cache, prefix, tokens, lengths=lengths, continuation_lengths=counts)


@pytest.mark.parametrize(
    "config",
    [
        tiny.SEQ2SEQ,
        tiny.DECODER.override(layer_masks=[decodax.SlidingWindow(size=4), decodax.Chunked(size=50)]),
        tiny.DECODER.override({"block.attention.backend": "blockwise"}),
        tiny.DECODER.override({"block.attention": own_layer.RunningMeanConfig()}),
    ],
)
def test_scores_equal_a_full_pass(config):
    model, source = tiny.model(config), {}
    if config is tiny.SEQ2SEQ:
        source = {"source_ids": tiny.ids(2, 5), "cross_attention_logit_biases": tiny.normal(2, 1, 128, 5)}
    found = np.asarray(
        jax.jit(score)(model, np.where(np.arange(100) < COUNTS[:, :, None], TOKENS, -100), COUNTS, **source)
    )
    for rank in range(3):
        ids, _ = decodax.pad_prefixes([[*prefix, *TOKENS[row, rank]] for row, prefix in enumerate(PREFIXES)])
        log_probs = np.asarray(jax.nn.log_softmax(tiny.full_pass(model, token_ids=ids, **source)))
        for row, prefix in enumerate(PREFIXES):
            expected = log_probs[row, len(prefix) - 1 + np.arange(100), TOKENS[row, rank]]
            np.testing.assert_allclose(found[row, rank], expected * (np.arange(100) < COUNTS[row, rank]), atol=2e-5)


def test_a_mask_that_looks_ahead_does_not_show_a_continuation_its_future():
    model = tiny.model(tiny.DECODER.override({"block.attention.mask": decodax.PrefixLM()}))
    hyps = tiny.search(model, PREFIXES, decodax.Sampling(max_new_tokens=5))
    np.testing.assert_allclose(score(model, hyps.tokens, hyps.lengths), hyps.token_log_probs, atol=2e-5)


def test_faults_raise_and_under_jit_give_nan():
    model, tokens = tiny.model(), TOKENS[:, :1, :4].copy()
    with pytest.raises(ValueError, match="input 1 has room for 3 more tokens"):
        score(model, tokens, None, size=8)
    for bad in (-1, 32):
        tokens[0, 0, 3] = bad
        with pytest.raises(ValueError, match=f"input 0 holds {bad}"):
            score(model, tokens, None)
        found = jax.jit(score, static_argnames="size")(model, tokens, np.full((2, 1), 4), size=8)
        assert np.isnan(found[:, 0, 3]).all() and np.isfinite(found[1, 0, :3]).all()


def test_memory_does_not_grow_with_length_times_vocabulary():
    model = jax.eval_shape(lambda: decodax.build(tiny.DECODER.override(vocab_size=20000)))
    program = jax.jit(score, static_argnames="size").lower(model, tiny.ids(2, 3, 2000), COUNTS, size=2048).compile()
    assert (
        program.memory_analysis().temp_size_in_bytes
        < 4 * (4 * forced._TOKENS_AT_ONCE * 20000)
        < 4 * 6 * 2000 * 20000 / 10
    )
