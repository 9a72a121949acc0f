import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scripted
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import EOS, A, B

import decodax
from decodax import BeamSearch, Greedy


def beams(width, steps, **fields):
    return BeamSearch(
        **{"num_beams": width, "num_return_sequences": width, "max_new_tokens": steps, "eos_token_id": EOS} | fields
    )


@settings(max_examples=15)
@given(seed=st.integers(0, 999), alpha=st.sampled_from([0.0, 1.0, -0.5]))
def test_a_beam_as_wide_as_the_search_space_is_brute_force(seed, alpha):
    table = scripted.random_table(seed, 4, 3)
    expected = scripted.brute_force(table, (EOS,), alpha)
    hyps = scripted.search(table, beams(32, 4, length_penalty=alpha, early_stopping="never"))
    scripted.assert_found(hyps, expected)
    assert (len(expected), hyps.finish_reason[0, 31]) == (31, "empty")


@pytest.mark.parametrize("early_stopping", [True, False, "never"])
@pytest.mark.parametrize("eos", [(1,), (1, 4)])
def test_a_narrow_beam_follows_the_rule_row_by_row(early_stopping, eos):
    tables = np.stack([scripted.random_table(seed, 9, 5) for seed in range(48)])
    configs = tuple(
        beams(3, 5 + row % 5, eos_token_id=eos, early_stopping=early_stopping, length_penalty=[1, 0, 2, -0.5][row % 4])
        for row in range(48)
    )
    hyps = scripted.search(tables, configs, [[0]] * 48)
    for row, (table, config) in enumerate(zip(tables, configs, strict=True)):
        expected = scripted.beam_by_lists(
            lambda tokens, table=table: table[len(tokens), [0, *tokens][-1]].tolist(),
            *(3, config.max_new_tokens, eos, config.length_penalty, early_stopping),
        )
        scripted.assert_found(hyps, expected, row)


def test_the_python_loop_gives_the_same_result():
    table = scripted.random_table(0, 5, 5)
    jax.tree.map(
        np.testing.assert_allclose,
        scripted.search(table, beams(3, 5), loop="python"),
        scripted.search(table, beams(3, 5)),
    )


def test_the_python_loop_hands_over_concrete_values():
    def count_up(token_ids, cache):
        return 5 * np.eye(6)[np.asarray(token_ids)[:, 0] + 1], cache

    hyps = decodax.greedy_search(count_up, None, [[1]], config=Greedy(eos_token_id=5, max_new_tokens=6), loop="python")
    assert scripted.sequences(hyps) == [[2, 3, 4, 5]]
    assert hyps.scores[0, 0] == pytest.approx(4 * (5 - math.log(math.exp(5) + 5)), abs=1e-5)


def forking(first, ends):
    """After the first step, each token repeats until EOS is due, at the length given for it."""
    return scripted.table_of(
        10, 6, lambda step, last: {EOS if step + 1 == ends.get(last) else last: 1} if step else first
    )


@pytest.mark.parametrize(
    "config", [Greedy(max_new_tokens=8, eos_token_id=EOS, pad_token_id=5), beams(1, 8, pad_token_id=5)]
)
def test_a_finished_row_does_not_run_on(config):
    hyps = scripted.search(
        np.stack([forking({EOS: 0.9, A: 0.1}, {}), forking({A: 0.9, B: 0.1}, {A: 6})]), config, [[0], [0]]
    )
    assert hyps.lengths[:, 0].tolist() == [1, 6]
    assert hyps.tokens[:, 0].tolist() == [[EOS] + [5] * 7, [A] * 5 + [EOS, 5, 5]]
    np.testing.assert_allclose(hyps.token_log_probs[:, 0], [[math.log(0.9)] + [0] * 7] * 2, atol=1e-6)


def test_the_penalty_does_not_count_the_prompt():
    hyps = scripted.search(
        forking({A: 0.6, B: 0.4}, {A: 2, B: 4}), beams(2, 10, early_stopping="never"), [[0], [0] * 100]
    )
    for row in range(2):
        scripted.assert_found(hyps, [(math.log(0.4) / 4, [B, B, B, EOS]), (math.log(0.6) / 2, [A, EOS])], row)


def test_the_gnmt_form_of_the_penalty():
    hyps = scripted.search(
        forking({A: 0.6, B: 0.4}, {A: 2, B: 4}), beams(2, 10, length_penalty=0.6, length_penalty_form="gnmt")
    )
    np.testing.assert_allclose(hyps.scores[0], [math.log(0.6) / (7 / 6) ** 0.6, math.log(0.4) / 1.5**0.6], rtol=1e-5)


@pytest.mark.parametrize(
    ("early_stopping", "best"),
    [
        (True, (math.log(0.3) / 2, [B, EOS])),
        (False, (math.log(0.3) / 2, [B, EOS])),
        ("never", (math.log(0.2) / 10, [A] * 9 + [EOS])),
    ],
)
def test_only_never_waits_for_a_long_winner(early_stopping, best):
    table = forking({EOS: 0.5, B: 0.3, A: 0.2}, {B: 2, A: 10})
    scripted.assert_found(scripted.search(table, beams(2, 10, early_stopping=early_stopping)), [best])


def test_several_eos_ids_do_not_starve_the_beam():
    table = forking({1: 0.3, 4: 0.25, 5: 0.2, A: 0.15, B: 0.1}, {A: 5, B: 5})
    hyps = scripted.search(table, beams(2, 5, eos_token_id=(1, 4, 5), early_stopping="never"))
    scripted.assert_found(hyps, [(math.log(0.15) / 5, [A] * 4 + [EOS]), (math.log(0.1) / 5, [B] * 4 + [EOS])])


def test_beams_stay_distinct_under_prefixes_that_hold_eos():
    hyps = tiny.search(tiny.model(), [[EOS], [EOS, 5, EOS, EOS]], beams(4, 6))
    assert [len({tuple(tokens) for tokens in scripted.sequences(hyps, row) if tokens}) for row in range(2)] == [4, 4]


@pytest.mark.parametrize("config", [Greedy(max_new_tokens=6), beams(4, 6)])
def test_padding_and_neighbours_change_nothing(config):
    model, short, long = tiny.model(), [5, 6], [7, 8, 9, 10, 11]
    alone = np.concatenate([tiny.search(model, [prefix], config).tokens for prefix in (short, long)])
    np.testing.assert_array_equal(tiny.search(model, [short, long], config).tokens, alone)
    np.testing.assert_array_equal(tiny.search(model, [long, short], config).tokens, alone[::-1])
    np.testing.assert_array_equal(tiny.search(model, [short, long], config, width=64).tokens, alone)


@pytest.mark.parametrize(("prompt", "special"), [([2, 5, 2, 6], 2), ([0, 5, 0], 0)])
def test_padding_is_never_found_by_value(prompt, special):
    model, config = tiny.model(), Greedy(min_new_tokens=4, max_new_tokens=4, eos_token_id=special, pad_token_id=special)
    hyps = tiny.search(model, [prompt], config, width=5)
    assert hyps.lengths[0, 0] == 4
    tiny.assert_rescored(hyps, [prompt], lambda ids: tiny.full_pass(model, ids))


def test_scores_add_up():
    model, prefixes = tiny.model(), [[5], [6, 7, 8], [9, 10]]
    hyps = tiny.search(model, prefixes, beams(4, 12, eos_token_id=range(1, 5), length_penalty=0.7))
    assert len(set(hyps.lengths.flat)) > 2
    tiny.assert_rescored(hyps, prefixes, lambda ids: tiny.full_pass(model, ids))
    np.testing.assert_allclose(hyps.scores, hyps.token_log_probs.sum(-1) / hyps.lengths**0.7, rtol=1e-5)


def test_a_row_that_runs_off_the_positions_ends_with_context():
    model = tiny.model(tiny.DECODER.override(positions=decodax.LearnedPositions(), max_positions=16))
    hyps = tiny.search(model, [[3] * 12, [3] * 3, [3] * 16], BeamSearch(num_beams=2, max_new_tokens=10))
    assert hyps.lengths[:, 0].tolist() == [5, 10, 1]
    assert hyps.finish_reason[:, 0].tolist() == ["context", "length", "context"]
    with pytest.raises(ValueError, match="input 1 has 17 tokens"):
        tiny.search(model, [[3], [3] * 17], Greedy(max_new_tokens=10))


@pytest.mark.parametrize("config", [Greedy(max_new_tokens=4), beams(2, 4, eos_token_id=None)])
@pytest.mark.parametrize(("value", "reason"), [(np.nan, "nan"), (np.inf, "nan"), (-np.inf, "dead_end")])
def test_unusable_scores_end_only_their_row_and_say_why(config, value, reason):
    tables = np.stack([scripted.random_table(0, 4, 5)] * 2)
    clean = scripted.search(tables, config, [[0], [0]])
    tables[0, 2] = value
    hyps = scripted.search(tables, config, [[0], [0]])
    assert (hyps.finish_reason[0, 0], hyps.lengths[0, 0]) == (reason, 2)
    assert np.isfinite(hyps.scores).all()
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[1], b[1]), hyps, clean)


def uniform(token_ids, cache):
    return jnp.zeros((len(token_ids), 8)), cache


@pytest.mark.parametrize(
    ("prefix", "lengths", "fields", "message"),
    [
        ([[0.5]], None, {}, "integers"),
        ([[3], [8]], None, {}, "input 1 holds 8"),
        ([[-100]], None, {}, "input 0 holds -100"),
        ([[3], [3]], [1, 0], {}, "input 1 has length 0"),
        ([[3]], None, {"eos_token_id": 8}, "eos_token_id holds 8"),
    ],
)
def test_bad_ids_raise(prefix, lengths, fields, message):
    with pytest.raises(ValueError, match=message):
        decodax.greedy_search(uniform, None, prefix, lengths=lengths, config=Greedy(max_new_tokens=2, **fields))


def test_under_jit_bad_ids_and_empty_prefixes_end_their_rows():
    @jax.jit
    def compiled(prefix, lengths):
        return decodax.greedy_search(
            uniform, None, prefix, lengths=lengths, config=Greedy(max_new_tokens=2)
        ).finish_reason

    assert compiled(np.array([[3, -7], [8, 0], [3, 3]]), np.array([1, 1, 0])).tolist() == [["length"], ["nan"], ["nan"]]


def test_a_cache_that_already_holds_the_last_token_is_refused():
    model = tiny.model()
    cache = model.prefill_states([[5, 6]], max_sequence_length=16)
    with pytest.raises(ValueError, match="lengths - 1"):
        decodax.beam_search(decodax.make_tokens_to_scores(model), cache, [[5, 6]], config=beams(2, 3))


def test_a_linen_model_and_its_cache_collection_decode():
    class Recurrent(nn.Module):
        @nn.compact
        def __call__(self, ids):
            state = self.variable("cache", "state", jnp.zeros, (len(ids), 8))
            state.value = jnp.tanh(nn.Dense(8)(state.value) + 3 * nn.Embed(6, 8)(ids[:, 0]))
            return nn.Dense(6)(state.value)

    params, empty = Recurrent().init(jax.random.key(0), np.zeros((1, 1), int))["params"], {"state": jnp.zeros((1, 8))}

    @jax.jit
    def tokens_to_scores(ids, cache):
        logits, changed = Recurrent().apply({"params": params, "cache": cache}, ids, mutable="cache")
        return jax.nn.log_softmax(logits), changed["cache"]

    def from_scratch(tokens):
        cache = empty
        for token in [0, *tokens]:
            log_probs, cache = tokens_to_scores(np.array([[token]]), cache)
        return log_probs[0].tolist()

    expected = scripted.beam_by_lists(from_scratch, 3, 6, (EOS,), 1.0, False)
    scripted.assert_found(decodax.beam_search(tokens_to_scores, empty, [[0]], config=beams(3, 6)), expected)


@pytest.mark.parametrize("config", [Greedy(max_new_tokens=2), beams(2, 2)])
def test_one_cache_index_cannot_serve_unequal_prefixes(config):
    def run(lengths):
        cache = {"attention": {"cache_index": jnp.int32(0)}}
        return decodax.search(uniform, cache, np.ones((2, 2), int), lengths=lengths, config=config)

    assert set(run(np.array([2, 2])).finish_reason[:, 0].tolist()) <= {"length", "eos"}
    with pytest.raises(ValueError, match=r"unequal lengths.*cache_index.*StepModel"):
        run(np.array([1, 2]))
    assert (jax.jit(run)(np.array([1, 2])).finish_reason[:, 0] == "nan").all()


@pytest.mark.parametrize("rule", ["transformers", "ctranslate2"])
def test_without_normalizing_scores_are_summed_as_they_come(rule):
    table = scripted.random_table(0, 3, 3) + 0.9 * scripted.random_table(1, 3, 3)
    config = beams(16, 3, length_penalty=1.0, rule=rule, suppress_tokens=[0])
    expected = [one for one in scripted.brute_force(table, (EOS,), 1.0) if 0 not in one[1]]
    scripted.assert_found(scripted.search(table, config.override(normalize=False)), expected)
    assert abs(scripted.search(table, config).scores[0, 0] - expected[0][0]) > 0.1


def test_a_limit_on_new_tokens_wins_over_one_on_the_whole_length():
    config = Greedy(max_length=2, max_new_tokens=4, min_length=9, min_new_tokens=2, eos_token_id=0)
    assert scripted.sequences(decodax.greedy_search(uniform, None, [[3]], config=config)) == [[1, 1, 0]]


def test_a_search_step_sorts_nothing():
    def run(table):
        return decodax.beam_search(
            lambda ids, cache: (table[ids[:, 0] % 4], cache), None, [[0], [1]], config=beams(4, 8)
        )

    assert " sort(" not in jax.jit(run).lower(tiny.normal(4, 5000)).compile().as_text()
