import jax
import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from patterns import causal_mask

import decodax


def masked(mask, backend="auto", **fields):
    return tiny.model(
        tiny.DECODER.override({"block.attention.mask": mask, "block.attention.backend": backend}, **fields)
    )


def assert_continues_like_a_full_pass(model, ids, expected, lengths, chunk_size, steps):
    states = model.prefill_states(ids, lengths=lengths, max_sequence_length=ids.shape[1], chunk_size=chunk_size)
    rows, at = np.arange(len(ids))[:, None], np.array(lengths)[:, None]
    for counts in steps:
        index = at + np.arange(max(counts))
        states, logits = model.extend_step(states, ids[rows, index], lengths=counts)
        real = np.arange(max(counts)) < np.array(counts)[:, None]
        np.testing.assert_allclose(np.asarray(logits)[real], expected[rows, index][real], atol=2e-5)
        at = at + np.array(counts)[:, None]


@settings(max_examples=10)
@given(
    pair=causal_mask,
    backend=st.sampled_from(["dense", "blockwise"]),
    lengths=st.lists(st.integers(0, 13), min_size=2, max_size=2),
    chunk_size=st.integers(1, 9),
    steps=st.lists(st.sampled_from([[1, 1], [0, 1], [3, 1], [2, 3]]), min_size=3, max_size=3),
)
def test_chunked_prefill_and_stepping_equal_a_full_pass(pair, backend, lengths, chunk_size, steps):
    ids = tiny.ids(2, 23)
    expected = np.asarray(tiny.full_pass(masked(pair[0], "dense"), ids))
    assert_continues_like_a_full_pass(masked(pair[0], backend), ids, expected, lengths, chunk_size, steps)


@pytest.mark.parametrize("chunk_size", [1, 3, 4, 5, 8, 16])
@pytest.mark.parametrize(
    ("mask", "lengths"), [(decodax.SlidingWindow(size=4), [13, 3]), (decodax.Chunked(size=4), [6, 6])]
)
def test_windows_and_chunks_keep_their_borders_however_tokens_are_fed(mask, lengths, chunk_size):
    model, ids = masked(mask), tiny.ids(2, 18)
    assert_continues_like_a_full_pass(
        model, ids, np.asarray(tiny.full_pass(model, ids)), lengths, chunk_size, [[1, 1], [3, 3]]
    )


def test_a_prefix_lm_is_prefilled_in_one_piece_and_then_steps_causally():
    model, ids = masked(decodax.PrefixLM()), tiny.ids(2, 12)
    expected = np.asarray(tiny.full_pass(model, ids, prefix_lengths=np.array([7, 4])))
    assert_continues_like_a_full_pass(model, ids, expected, [7, 4], 2, [[1, 1], [3, 2]])


def test_a_prefix_that_would_be_ignored_or_cut_is_refused():
    with pytest.raises(ValueError, match="no layer reads prefix_lengths"):
        tiny.model()([[5, 6]], prefix_lengths=[1])
    with pytest.raises(ValueError, match="needs one after its prefix"):
        decodax.Generator(masked(decodax.PrefixLM(length=2))).generate([[5, 6]])


def test_long_inputs_take_the_blockwise_path_by_themselves_and_agree_with_the_dense_one():
    ids, mask = tiny.ids(2, 1300), decodax.Causal()
    expected = np.asarray(tiny.full_pass(masked(mask, "dense", positions=tiny.RELATIVE), ids))
    model = masked(mask, positions=tiny.RELATIVE)
    np.testing.assert_allclose(tiny.full_pass(model, ids), expected, atol=2e-5)
    assert_continues_like_a_full_pass(model, ids, expected, [1290, 300], 256, [[1, 1]])


def test_one_program_prefills_every_length(caplog):
    model = tiny.model()
    with jax.log_compiles():
        model.prefill_states(tiny.ids(1, 2), max_sequence_length=41, chunk_size=8)
        assert "Compiling" in caplog.text
        caplog.clear()
        found = [model.prefill_states(tiny.ids(1, n), max_sequence_length=41, chunk_size=8) for n in range(1, 42)]
    assert "Compiling" not in caplog.text
    assert [states.time_step.item() for states in found] == list(range(1, 42))


def prefill(model, ids):
    return model.prefill_states(ids, max_sequence_length=ids.shape[1])


def train(model, ids):
    return jax.grad(lambda model: (model(ids, segment_ids=ids) ** 2).mean())(model)


@pytest.mark.parametrize("work", [prefill, train])
@pytest.mark.parametrize("positions", [decodax.RotaryPositions(), decodax.RelativePositions()])
def test_temporary_memory_grows_linearly(work, positions):
    model = tiny.model(tiny.DECODER.override(positions=positions))
    short, long = (
        jax.jit(work).lower(model, tiny.ids(1, length)).compile().memory_analysis().temp_size_in_bytes
        for length in (2048, 20480)
    )
    assert long <= 12 * short
