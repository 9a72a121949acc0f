import jax
import numpy as np
import pytest
import tiny
from counting import counting
from hypothesis import given
from hypothesis import strategies as st

import decodax

SHOTS = tiny.ids(100, seed=100).tolist()
QUESTIONS = [[*SHOTS, first, *tiny.ids(9, seed=first).tolist()] for first in range(12)]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert [result.tokens for result in ours] == [result.tokens for result in theirs]
        np.testing.assert_allclose([one.score for one in ours], [one.score for one in theirs], atol=2e-5)


def alone(model, inputs, **options):
    return [decodax.Generator(model).generate([item], **options)[0] for item in inputs]


@pytest.mark.parametrize("model", [tiny.model, lambda: decodax.Ensemble([tiny.model(), tiny.model()])])
def test_a_shared_prefix_is_computed_once(model):
    with counting() as counts:
        found = decodax.Generator(model(), prompt_memory=0).generate(QUESTIONS, max_new_tokens=4)
    assert sum(counts.prefilled) == 100 + 12 * 9
    assert_same(found, alone(model(), QUESTIONS, max_new_tokens=4))


def test_scoring_and_evaluating_compute_a_shared_prefix_once():
    generator = decodax.Generator(tiny.model())
    with counting() as counts:
        found = generator.score(QUESTIONS, [[3, 4]] * 12)
    assert sum(counts.prefilled) == 100 + 12 * 9
    assert_same(found, [decodax.Generator(tiny.model()).score([item], [[3, 4]])[0] for item in QUESTIONS])
    with counting() as counts:
        decodax.Evaluator(None, QUESTIONS, QUESTIONS, metrics="chrf", max_new_tokens=4)(tiny.model())
    assert sum(counts.prefilled) == 100 + 12 * 9


def test_each_turn_of_two_conversations_prefills_only_its_new_tokens():
    generator = decodax.Generator(tiny.model())
    chats = [tiny.ids(20, seed=seed).tolist() for seed in (1, 2)]
    for turn in range(10):
        for chat in chats:
            with counting() as counts:
                found = generator.generate([chat], max_new_tokens=4)
            assert counts.prefilled == [15 if turn else 19]
            assert_same(found, alone(tiny.model(), [chat], max_new_tokens=4))
            chat += found[0][0].tokens + tiny.ids(11, seed=turn).tolist()


def test_what_is_kept_stays_within_its_bound():
    # 128 cells in 2 layers, each a key and a value for 2 heads of 4 floats.
    one_prompt = 128 * 2 * 2 * 2 * 4 * 4
    generator = decodax.Generator(tiny.model(), prompt_memory=2.5 * one_prompt)
    prompts = [tiny.ids(20, seed=seed).tolist() for seed in range(3)]
    for prompt in prompts:
        generator.generate([prompt], max_new_tokens=4)
    with counting() as counts:
        for prompt in reversed(prompts):
            generator.generate([[*prompt, 5]], max_new_tokens=4)
        generator.prompt_memory = 0
        generator.generate([[*prompts[0], 5, 6]], max_new_tokens=4)
    assert counts.prefilled == [1, 1, 20, 21]


def test_nothing_kept_serves_other_weights_or_the_same_call_again():
    generator = decodax.Generator(jax.tree.map(lambda leaf: leaf, tiny.model()))
    with counting() as counts:
        for _ in range(2):
            generator.generate([SHOTS], max_new_tokens=4)
        weight = generator.model.blocks[0].attention.qkv.weight
        weight.set_value(-weight.get_value())
        found = generator.generate(QUESTIONS[:1], max_new_tokens=4)
    assert counts.prefilled == [99, 99, 109]
    assert_same(found, alone(generator.model, QUESTIONS[:1], max_new_tokens=4))


def test_a_nan_in_one_prompt_does_not_reach_another_that_starts_alike():
    model = jax.tree.map(lambda leaf: leaf, tiny.model())
    model.embedding.set_value(model.embedding.get_value().at[0].set(np.nan))
    start = [token or 1 for token in SHOTS]
    inputs = [[*start, 0, 5], [*start, 6, 5]]
    options = {"max_new_tokens": 4, "suppress_tokens": [0]}
    spoilt, sound = decodax.Generator(model).generate(inputs, slots=1, **options)
    assert spoilt[0].finish_reason == "nan"
    assert_same([sound], alone(model, inputs[1:], **options))


WINDOWED = tiny.DECODER.override({"block.attention.mask": decodax.SlidingWindow(size=40)})
prompts = st.builds(
    lambda stem, cut, tail: tiny.ids(60, seed=stem).tolist()[:cut] + tail,
    st.integers(0, 1),
    st.integers(0, 60),
    st.lists(st.integers(0, 31), min_size=1, max_size=3),
)


@pytest.mark.parametrize("config", [tiny.DECODER, WINDOWED])
@given(calls=st.lists(st.lists(prompts, min_size=1, max_size=7), min_size=1, max_size=3))
def test_an_answer_depends_on_neither_its_batch_nor_earlier_calls(config, calls):
    model = tiny.model(config)
    generator = decodax.Generator(model)
    options = {"num_beams": 2, "max_new_tokens": 6, "eos_token_id": range(1, 6)}
    for inputs in calls:
        assert_same(generator.generate(inputs, slots=2, **options), alone(model, inputs, **options))
