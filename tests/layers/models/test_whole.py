import jax
import numpy as np
import optax
import pytest
import reference
import tiny
from flax import nnx

import decodax


def test_an_encoder_decoder_matches_numpy():
    model, source, target = tiny.model(tiny.SEQ2SEQ), tiny.ids(1, 8), tiny.ids(1, 6, seed=1)
    encoded = reference.stack(model.encoder, source[0, :5], embedding=model.decoder.embedding)
    found = tiny.full_pass(model, source, target, source_lengths=np.array([5]))
    np.testing.assert_allclose(found[0], reference.decoder(model.decoder, target[0], source=encoded), atol=2e-5)


def test_a_shared_and_tied_table_is_one_parameter():
    model = tiny.model(
        tiny.SEQ2SEQ.override({"decoder.tie_embeddings": True, "decoder.vocab_size": 33, "encoder.vocab_size": 33})
    )
    assert [leaf.shape for leaf in jax.tree.leaves(model)].count((33, 16)) == 1


def test_rows_with_different_decoder_prefixes_equal_their_solo_runs():
    model, sources, prefixes = tiny.model(tiny.SEQ2SEQ), tiny.ids(3, 5), [[0], [0, 5, 6, 7], list(range(9))]
    config = decodax.BeamSearch(
        num_beams=3, max_new_tokens=6, min_length=6, eos_token_id=range(1, 12), forced_bos_token_id=20
    )
    together = tiny.search(model, prefixes, config, source_ids=sources)
    assert together.tokens[0, 0, 0] == 20
    assert (together.lengths[:2, 0] >= [6, 3]).all()
    for row, prefix in enumerate(prefixes):
        alone = tiny.search(model, [prefix], config, width=9, source_ids=sources[row : row + 1])
        np.testing.assert_array_equal(together.tokens[row], alone.tokens[0])


@pytest.mark.parametrize("backend", ["dense", "blockwise"])
def test_packed_examples_do_not_leak(backend):
    attention = ("encoder.block.attention", "decoder.block.attention", "decoder.block.cross_attention")
    model = tiny.model(tiny.SEQ2SEQ.override({f"{path}.backend": backend for path in attention}))
    source, target = tiny.ids(1, 6), tiny.ids(1, 6, seed=1)
    segments = {"segment_ids": np.array([[1, 1, 1, 2, 2, 0]]), "source_segment_ids": np.array([[1, 1, 2, 2, 2, 0]])}
    packed = tiny.full_pass(model, source, target, **segments)
    altered = tiny.full_pass(model, source ^ [[1, 1, 0, 0, 0, 1]], target ^ [[1, 1, 1, 0, 0, 1]], **segments)
    np.testing.assert_array_equal(altered[0, 3:5], packed[0, 3:5])
    np.testing.assert_allclose(packed[0, 3:5], tiny.full_pass(model, source[:, 2:5], target[:, 3:5])[0], atol=2e-5)


@pytest.mark.parametrize(
    ("dtype", "backend"),
    [("float32", "dense"), ("bfloat16", "dense"), ("float32", "blockwise"), ("bfloat16", "blockwise")],
)
def test_empty_rows_and_sources_give_finite_values_and_gradients(dtype, backend):
    attention = ("encoder.block.attention", "decoder.block.attention", "decoder.block.cross_attention")
    layers = {"encoder.num_layers": 1, "decoder.num_layers": 1}
    model = tiny.model(tiny.SEQ2SEQ.override({f"{path}.backend": backend for path in attention} | layers), dtype)
    source, target = tiny.ids(3, 5), tiny.ids(3, 4, seed=1)

    def loss(model):
        logits = model(source, target, source_lengths=[5, 0, 5], lengths=[4, 4, 0])
        return (logits**2).mean(), logits

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(model)
    assert all(np.isfinite(np.asarray(leaf, np.float32)).all() for leaf in jax.tree.leaves((gradients, logits)))
    np.testing.assert_allclose(logits[0], tiny.full_pass(model, source, target)[0], atol=2e-5)


def test_a_model_learns_a_sequence_and_beam_search_finds_it_inside_the_training_step():
    model, ids = decodax.build(tiny.DECODER.override(num_layers=1)), np.array([[0, 9, 4, 7, 4, 1]])
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)

    @nnx.jit
    def train(model, optimizer):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(ids[:, :-1]), ids[:, 1:]).mean()

        optimizer.update(model, nnx.grad(loss)(model))
        config = decodax.BeamSearch(max_new_tokens=5, eos_token_id=1)
        return decodax.beam_search(
            decodax.make_tokens_to_scores(model), model.init_states(1, 8), ids[:, :1], config=config
        )

    found = [train(model, optimizer).tokens[0, 0].tolist() for _ in range(40)]
    assert found[0] != found[-1] == [9, 4, 7, 4, 1]
