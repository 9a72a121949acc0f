import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scripted
import tiny
from hypothesis import given
from hypothesis import strategies as st

import decodax
from decodax.decoding import cache as caches
from decodax.layers.cache.cells import CellTable

WINDOW = tiny.DECODER.override({"block.attention.mask": decodax.SlidingWindow(size=4)})
MIXED = tiny.DECODER.override(layer_masks=[decodax.Chunked(size=3), decodax.Causal()])


@pytest.mark.parametrize("config", [tiny.DECODER, WINDOW, MIXED])
def test_lineage_equals_a_gathered_cache_and_no_cache(config):
    model, prefix = tiny.model(config), [5, 6, 7, 8, 9, 10]
    search = decodax.BeamSearch(num_beams=4, num_return_sequences=4, max_new_tokens=20)

    def without_cache(tokens):
        ids, lengths = decodax.pad_prefixes([prefix + tokens], width=26)
        return np.asarray(jax.nn.log_softmax(tiny.full_pass(model, ids)))[0, lengths[0] - 1].tolist()

    expected = scripted.beam_by_lists(without_cache, 4, 20, (), 1.0, False)
    scripted.assert_found(tiny.search(model, [prefix], search), expected)

    # As a bare list of arrays, the cache is tiled and gathered like any user's.
    leaves, structure = jax.tree.flatten(model.prefill_states([prefix[:-1]], max_sequence_length=32))

    def gathered(token_ids, leaves):
        states, logits = model.extend_step(structure.unflatten(leaves), token_ids)
        return logits[:, 0], jax.tree.leaves(states)

    scripted.assert_found(decodax.beam_search(gathered, leaves, [prefix], config=search), expected)


@given(
    window=st.sampled_from([None, 1, 3]),
    parents=st.lists(st.lists(st.integers(0, 2), min_size=3, max_size=3), min_size=8, max_size=8),
)
def test_each_beam_reads_exactly_its_ancestors_and_cells_are_reused(window, parents):
    table, written, histories = CellTable(window, jnp.zeros((1, 0), jnp.int32)).fork(3, 8), {}, [[], [], []]
    for step, chosen in enumerate(parents):
        table, placement = jax.jit(CellTable.place)(table, decodax.Tokens.of(3, 1, offset=step))
        histories = [[*history, (step, beam)][-(window or 8) :] for beam, history in enumerate(histories)]
        written |= {cell: (step, beam) for beam, cell in enumerate(placement.cells[0].tolist())}
        for history, lineage in zip(histories, np.asarray(placement.lineage[0]), strict=True):
            assert sorted(written[cell] for cell in np.flatnonzero(lineage)) == history
        assert placement.cells.max() < len({token for history in histories for token in history})
        table, histories = table.follow(jnp.array([chosen])), [histories[parent] for parent in chosen]


def key_bytes(config, prompt, num_beams, steps):
    def forked(model):
        states = model.init_states(1, prompt + steps, prompt_capacity=prompt)
        return caches.fork(states, 1, num_beams, steps).layers

    return sum(4 * leaf.size for leaf in jax.tree.leaves(jax.eval_shape(forked, tiny.model(config))))


TOKEN_BYTES = 2 * 2 * 2 * 4 * 4  # Layers, keys and values, KV heads, head_dim, float32.


def test_beams_share_the_prompt():
    assert key_bytes(tiny.DECODER, 512, 1, 64) == (512 + 64) * TOKEN_BYTES
    assert key_bytes(tiny.DECODER, 512, 8, 64) == (512 + 8 * 64) * TOKEN_BYTES


@pytest.mark.parametrize("mask", [decodax.SlidingWindow(size=4), decodax.Chunked(size=4)])
def test_a_local_layer_keeps_only_its_window_also_under_beam_search(mask):
    assert (
        key_bytes(tiny.DECODER.override({"block.attention.mask": mask}), 10_000, 8, 5_000) == (4 + 8 * 4) * TOKEN_BYTES
    )


def test_following_parents_moves_no_key():
    states = caches.fork(tiny.model(tiny.CROSS).init_states(2, 8, cross_attention_data=tiny.normal(2, 3, 16)), 2, 3, 4)
    followed = caches.follow(states, jnp.array([[2, 0, 0], [1, 1, 2]]))
    before, after = (jax.tree.leaves((one.layers, one.source)) for one in (states, followed))
    assert all(a is b for a, b in zip(before, after, strict=True))


def test_rolling_a_window_back_to_keys_that_it_dropped_raises():
    model = tiny.model(WINDOW)
    states = model.prefill_states(tiny.ids(1, 10), max_sequence_length=16)
    with pytest.raises(ValueError, match="lacks the keys"):
        model.extend_step(states.replace(time_step=states.time_step - 2), [[3]])
    with pytest.raises(ValueError, match="lacks the keys"):
        rolled_back = states.replace(time_step=states.time_step - 2)
        decodax.greedy_search(
            decodax.make_tokens_to_scores(model), rolled_back, tiny.ids(1, 9), config=decodax.Greedy()
        )


def test_a_search_does_not_see_keys_that_were_rolled_back():
    model, config = tiny.model(), decodax.BeamSearch(max_new_tokens=5)
    states = model.prefill_states([[5, 6, 7, 8, 9]], max_sequence_length=16)
    states = states.replace(time_step=states.time_step - 3)
    hyps = decodax.beam_search(decodax.make_tokens_to_scores(model), states, [[5, 6, 7]], config=config)
    tiny.assert_rescored(jax.device_get(hyps), [[5, 6, 7]], lambda ids: tiny.full_pass(model, ids))
