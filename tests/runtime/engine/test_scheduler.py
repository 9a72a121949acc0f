import numpy as np
import pytest
import tiny
from counting import counting

import decodax
from decodax.runtime.engine import memory, shapes

WINDOWED = tiny.DECODER.override({"block.attention.mask": decodax.SlidingWindow(size=24)})


@pytest.mark.parametrize("config", [tiny.DECODER, tiny.SEQ2SEQ])
def test_concurrent_lanes_give_what_one_slot_gives(config):
    inputs = [tiny.ids(1 + index % 23, seed=index).tolist() for index in range(70)]
    options = {"num_beams": 8, "max_new_tokens": 8, "eos_token_id": range(1, 6)}
    generator = decodax.Generator(tiny.model(config))
    together, alone = generator.generate(inputs, **options), generator.generate(inputs, slots=1, **options)
    assert [ranked[0].tokens for ranked in together] == [ranked[0].tokens for ranked in alone]
    assert [ranked[0].score for ranked in together] == pytest.approx([ranked[0].score for ranked in alone], abs=2e-5)


def test_a_generous_limit_costs_no_memory_and_no_program():
    generator = decodax.Generator(tiny.model(), defaults={"max_length": 131_072})
    options = {"eos_token_id": 7, "logit_bias": {7: 99}, "min_new_tokens": 5}
    with counting() as modest:
        expected = generator.generate([[5, 6]], max_new_tokens=64, **options)
    with counting() as generous:
        assert generator.generate([[5, 6]], **options) == expected
    assert (generous.sizes, generous.compiles) == (modest.sizes, 0)


def test_a_long_prompt_steps_apart_from_short_ones():
    inputs = [tiny.ids(length, seed=seed).tolist() for seed, length in enumerate([9] * 31 + [1000])]
    with counting() as counts:
        decodax.Generator(tiny.model()).generate(inputs, max_new_tokens=3)
    assert counts.lanes == [(1, 1024, 128), (64, 128, 128)]
    assert sum(counts.prefilled) == 31 * 8 + 999


def test_a_long_output_leaves_the_slots_of_short_ones_behind():
    configs = [decodax.Greedy(max_new_tokens=limit) for limit in (3, 600, 3)]
    with counting() as counts:
        results = decodax.Generator(tiny.model()).generate([[5], [6], [7]], configs)
    assert [len(result.tokens) for [result] in results] == [3, 600, 3]
    assert counts.lanes == [(4, 128, 128), (1, 128, 512), (1, 128, 1024)]


def test_other_stop_strings_and_token_lists_compile_nothing():
    generator = decodax.Generator(tiny.model(), tiny.tokenizer())

    def generate(word):
        options = {"bad_words_ids": [[3] * word] * word, "suppress_tokens": range(word), "stop_sequences": [[1] * word]}
        stops = [f"w{other}" for other in range(word, 2 * word)]
        return generator.generate("w5", stop_strings=stops, logit_bias={word: 99}, max_new_tokens=word, **options)

    generate(4)
    with counting() as counts:
        for word in range(5, 9):
            [[result]] = generate(word)
            assert (result.tokens, result.finish_reason) == ([word], "stop")
    assert counts.compiles == 0


@pytest.mark.parametrize(
    ("config", "search"),
    [
        (tiny.SEQ2SEQ, decodax.BeamSearch(num_beams=3, no_repeat_ngram_size=3, output_metrics=True)),
        (WINDOWED, decodax.BeamSearch(num_beams=32)),
        (WINDOWED, decodax.BeamSearch(num_beams=2)),
        (WINDOWED, decodax.Greedy(repetition_penalty=2.0)),
        (tiny.DECODER, decodax.Greedy(prompt_lookup_num_tokens=3)),
    ],
)
def test_a_search_that_grows_equals_one_with_room_from_the_start(config, search, monkeypatch):
    monkeypatch.setattr(shapes, "_first_steps", lambda *_: 8)
    model = tiny.model(config)
    search = search.override(max_new_tokens=40)
    item = tiny.ids(11).tolist()
    with counting() as counts:
        [[found]] = decodax.Generator(model).generate([item], search)
    assert [steps for _, _, steps in counts.lanes] == [8, 32, 128]
    if config is tiny.SEQ2SEQ:
        expected = tiny.search(model, [[0]], search, source_ids=np.array([item]))
        np.testing.assert_allclose(found.metrics.entropy, expected.metrics.entropy[0, 0], atol=1e-4)
    else:
        expected = tiny.search(model, [item], search.override(prompt_lookup_num_tokens=None))
    assert found.tokens == expected.tokens[0, 0].tolist()
    np.testing.assert_allclose(found.token_log_probs, expected.token_log_probs[0, 0], atol=2e-5)


def test_searches_that_outgrow_the_memory_go_on_in_fewer_slots_or_end_with_the_reason(monkeypatch):
    generator = decodax.Generator(tiny.model())
    inputs = [[5], [6], [7], [8]]
    options = {"max_new_tokens": 140, "do_sample": True, "seed": 0}
    with counting() as ample:
        expected = generator.generate(inputs, **options)
    assert ample.lanes == [(4, 128, 128), (4, 128, 512)]

    # A lane may take a third of what is free. That is four first slots, but not four grown ones.
    monkeypatch.setattr(memory, "free_bytes", lambda replica: 3 * ample.sizes[1])
    with counting() as tight:
        assert generator.generate(inputs, **options) == expected
    assert tight.lanes[:2] == [(4, 128, 128), (2, 128, 512)]

    monkeypatch.setattr(memory, "free_bytes", lambda replica: ample.sizes[1] // 4)
    with pytest.raises(ValueError, match=r"up to 512 tokens .* GB free; lower max_new_tokens"):
        generator.generate(inputs[:1], **options)


def test_after_a_warm_up_a_search_of_the_default_length_compiles_nothing():
    generator = decodax.Generator(tiny.model())
    generator.warm_up([[5]])
    with counting() as counts:
        assert len(generator.generate([[6]])[0][0].tokens) == 512
    assert counts.compiles == 0
