import dataclasses

import jax
import numpy as np
import own_layer
import pytest
import scripted
import tiny

import decodax
from decodax.runtime.engine.lane import Lane

LIMITED = {"positions": decodax.LearnedPositions(), "max_positions": 16}


def best(results):
    return [ranked[0].tokens for ranked in results]


@pytest.mark.parametrize(
    "config", [tiny.DECODER, tiny.SEQ2SEQ, tiny.DECODER.override({"block.attention": own_layer.RunningMeanConfig()})]
)
def test_refilled_slots_give_each_input_its_solo_result_in_input_order(config):
    model, inputs = (
        tiny.model(config),
        [tiny.ids(length, seed=length).tolist() for length in (3, 70, 1, 9, 40, *range(10, 19))],
    )
    search = decodax.BeamSearch(num_beams=3, num_return_sequences=2, max_new_tokens=8, eos_token_id=range(1, 6))
    results = decodax.Generator(model).generate(inputs, search, slots=2)
    assert len({len(tokens) for tokens in best(results)}) > 1
    for row, ranked in zip(inputs, results, strict=True):
        if config is tiny.SEQ2SEQ:
            source, lengths = decodax.pad_prefixes([row], width=70)
            alone = tiny.search(model, [[0]], search, source_ids=source, source_lengths=lengths)
        else:
            alone = tiny.search(model, [row], search, width=70, max_sequence_length=80)
        for rank, result in enumerate(ranked):
            length = alone.lengths[0, rank]
            assert (result.tokens, result.finish_reason) == (
                alone.tokens[0, rank, :length].tolist(),
                alone.finish_reason[0, rank],
            )
            np.testing.assert_allclose(result.token_log_probs, alone.token_log_probs[0, rank, :length], atol=2e-5)
            assert result.score == pytest.approx(alone.scores[0, rank], abs=2e-5)


def test_one_long_row_does_not_hold_the_batch():
    steps = []

    def count(scores, context):
        jax.debug.callback(lambda: steps.append(1))
        return scores

    limits, counter = [5, 5, 5, 5, 5, 5, 5, 200] * 8, decodax.stateless(count)
    configs = [decodax.Greedy(max_new_tokens=limit, processors=[counter]) for limit in limits]
    results = decodax.Generator(tiny.model()).generate(tiny.ids(64, 4), configs, slots=8)
    assert [len(tokens) for tokens in best(results)] == limits
    assert 200 <= len(steps) < 400


@pytest.mark.parametrize("poisoned", [[31, 4, 5], [4, 5, 31]])
def test_nan_stays_in_its_row_and_leaves_with_it(poisoned):
    clean, inputs = decodax.Generator(tiny.model()), [poisoned, [6, 7, 8], [9, 10], [11]]
    broken = decodax.Generator(jax.tree.map(lambda leaf: leaf, clean.model))
    broken.model.embedding[...] = broken.model.embedding[...].at[31].set(np.nan)
    options = {"num_beams": 2, "max_new_tokens": 4, "suppress_tokens": [31], "slots": 2}
    results = broken.generate(inputs, **options)
    assert (results[0][0].finish_reason, results[0][0].tokens) == ("nan", [])
    assert results[1:] == clean.generate(inputs, **options)[1:]


def test_few_programs_serve_all_lengths_and_none_is_added_for_new_weights_or_numbers(caplog):
    generator = decodax.Generator(tiny.model(tiny.DECODER.override(num_layers=1)))
    options = {"num_beams": 2, "max_new_tokens": 3, "repetition_penalty": 1.1}

    def compiled():
        return [record for record in caplog.records if record.getMessage().startswith("Compiling")]

    with jax.log_compiles():
        for length in range(1, 201):
            generator.generate([[5] * length], **options)
        # Three programs for each of five prompt widths, and one that reads the results.
        assert 0 < len(compiled()) <= 5 * 3 + 1
        caplog.clear()
        before = generator.generate([[5] * 9], **options)
        generator.model = tiny.randomized(generator.model, seed=1)
        changed = {"length_penalty": 0.5, "max_new_tokens": 5, "eos_token_id": 3, "repetition_penalty": 2}
        assert generator.generate([[5] * 9], **options | changed) != before
        assert not compiled()


def test_text_and_ids_agree_and_a_tokenizers_own_truncation_is_off():
    tokenizer = tiny.tokenizer()
    tokenizer.enable_truncation(1)
    generator = decodax.Generator(tiny.model(), tokenizer)
    result = generator.generate("w5 w6 w7", max_new_tokens=4)[0][0]
    assert result == generator.generate([5, 6, 7], max_new_tokens=4)[0][0]
    assert result.text == "".join(f" w{token}" for token in result.tokens if token > 2)
    assert tokenizer.truncation is not None
    assert generator.generate([]) == []


def test_the_default_limit_is_512():
    result = decodax.Generator(tiny.model()).generate([[5]])[0][0]
    assert (len(result.tokens), result.finish_reason) == (512, "length")


def test_decoder_prefixes_are_continued_row_by_row():
    model, sources = tiny.model(tiny.SEQ2SEQ), tiny.ids(3, 5)
    results = decodax.Generator(model, tiny.tokenizer()).generate(
        sources, decoder_prefixes=[None, "w5 w6", [0, 9]], max_new_tokens=5
    )
    expected = tiny.search(model, [[0], [0, 5, 6], [0, 9]], decodax.Greedy(max_new_tokens=5), source_ids=sources)
    assert best(results) == expected.tokens[:, 0].tolist()


def test_running_off_the_positions_ends_with_context_and_starting_beyond_them_raises():
    generator = decodax.Generator(tiny.model(tiny.DECODER.override(LIMITED)))
    prompts = [list(range(length)) for length in (12, 3, 16)]
    results = generator.generate(prompts, max_new_tokens=10)
    assert [(len(r[0].tokens), r[0].finish_reason) for r in results] == [(5, "context"), (10, "length"), (1, "context")]
    prompts[2] = [9, *prompts[2]]
    with pytest.raises(ValueError, match=r"input 2 has 17 tokens.*16 positions.*truncate=True"):
        generator.generate(prompts)
    cut = generator.generate(prompts, max_new_tokens=5, truncate=True)
    assert cut == generator.generate([*prompts[:2], prompts[2][-12:]], max_new_tokens=5)
    assert (len(cut[2][0].tokens), cut[2][0].finish_reason) == (5, "length")


def test_a_truncated_source_keeps_its_closing_token():
    model = tiny.model(tiny.SEQ2SEQ.override({"encoder.max_positions": 4}))
    generator = decodax.Generator(model, tiny.tokenizer(closing=True), defaults={"max_new_tokens": 3})
    assert generator.generate("w3 w4 w5 w6 w7", truncate=True) == generator.generate([3, 4, 5, 1])


def test_an_empty_prompt_starts_from_bos():
    generator = decodax.Generator(tiny.model(), defaults={"bos_token_id": 7, "max_new_tokens": 4})
    assert generator.generate([[]]) == generator.generate([[7]])


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([[3], [0.5]], {}, "input 1 holds 0.5"),
        ([[3], [32]], {}, "input 1 holds 32"),
        ([[3], [-100]], {}, "input 1 holds -100"),
        ([[3], []], {}, "input 1 is empty"),
        ([[3], None], {}, "input 1 must be"),
        (["text"], {}, "no tokenizer"),
        ([[3]], {"eos_token_id": 32}, "eos_token_id holds 32"),
        ([[3, 4]], {"max_length": 2}, "fill max_length=2"),
        ([[3]], {"decoder_prefixes": [[1], [2]]}, "one entry for each"),
        ([[3]], {"max_new_tokens": 10**12}, "lower max_new_tokens"),
        ([[3]], {"decoder_start_token_id": 3}, "no effect"),
        ([[3]], {"slots": 0}, "slots"),
        ([[3]], {"seed": 0}, "needs sampling"),
        ([[3]], {"do_sample": True, "seed": -1}, "seed must be"),
        ([[3]], {"do_sample": True, "top_p": 1.5}, "at most 1"),
        ([[3]], {"logit_bias": {32: 1}}, "logit_bias holds 32"),
        ([[3], [4]], {"config": [decodax.Greedy(), decodax.BeamSearch()]}, "may differ only"),
    ],
)
def test_bad_inputs_are_refused_by_name(inputs, options, message):
    with pytest.raises(ValueError, match=message):
        decodax.Generator(tiny.model()).generate(inputs, **options)


def test_samples_follow_from_the_seed_and_the_index_and_not_from_the_slots():
    generator, inputs = (
        decodax.Generator(tiny.model()),
        [tiny.ids(size, seed=size).tolist() for size in (3, 40, 1, 9, 9)],
    )
    config = decodax.Sampling(num_return_sequences=2, max_new_tokens=8, top_p=0.9, eos_token_id=[1, 2, 3])

    def tokens(inputs=inputs, **options):
        return [[result.tokens for result in ranked] for ranked in generator.generate(inputs, config, **options)]

    seeded = tokens(seed=7)
    assert seeded == tokens(seed=7, slots=2) == tokens(key=jax.random.key(7)) != tokens(seed=7 + 2**32)
    assert seeded[3] != seeded[4] and tokens() != tokens()
    direct = tiny.search(generator.model, inputs, config, key=jax.random.key(7))
    assert seeded == [scripted.sequences(direct, row) for row in range(5)]
    keys = jax.random.split(jax.random.key(0), 5)
    assert tokens(key=keys) == tokens(inputs[::-1], key=keys[::-1])[::-1]


def test_no_sampling_setting_compiles(caplog):
    generator, prompts = (
        decodax.Generator(tiny.model(), defaults={"do_sample": True, "max_new_tokens": 8}),
        [[5], [6, 7]],
    )
    generator.generate(prompts)
    changes = {"temperature": 0, "top_k": 5, "top_p": 0.5, "min_p": 0.1, "seed": 3, "logit_bias": {4: 1.0, 5: -1}}
    changes |= {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 2, "min_new_tokens": 2}
    with jax.log_compiles():
        for name, value in changes.items():
            generator.generate(prompts, **{name: value})
        generator.generate(prompts, [decodax.Sampling(top_k=2), decodax.Sampling(temperature=3)])
    assert not [record for record in caplog.records if record.getMessage().startswith("Compiling")]


def test_metrics_and_attentions_survive_refills_and_are_cut_to_each_inputs_size():
    generator, sources = decodax.Generator(tiny.model(tiny.SEQ2SEQ)), [tiny.ids(size).tolist() for size in (2, 9, 5)]
    config = decodax.BeamSearch(num_beams=2, output_metrics=True, output_attentions=True)
    configs = [config.override(max_new_tokens=limit) for limit in (3, 8, 5)]
    for source, config, (result,) in zip(sources, configs, generator.generate(sources, configs, slots=2), strict=True):
        alone, steps = tiny.search(generator.model, [[0]], config, source_ids=np.array([source])), config.max_new_tokens
        found = (result.metrics, result.attentions, result.cross_attentions)
        expected = (alone.metrics, alone.attentions[..., :steps], alone.cross_attentions)
        jax.tree.map(lambda ours, solo: np.testing.assert_allclose(ours, solo[0, 0], atol=1e-4), found, expected)


def test_after_a_warm_up_nothing_compiles_and_the_host_is_not_asked_for_each_token(caplog, monkeypatch):
    generator, options = decodax.Generator(tiny.model(tiny.SEQ2SEQ)), {"num_beams": 5, "max_new_tokens": 20}
    generator.warm_up([[5, 6], [7]], **options)
    calls, advance = [], Lane.advance
    monkeypatch.setattr(Lane, "advance", lambda self: calls.append(1) or advance(self))
    with jax.log_compiles():
        results = generator.generate([[8], [9, 10, 11]], **options)
    assert not [record for record in caplog.records if record.getMessage().startswith("Compiling")]
    assert (len(results[0][0].tokens), len(calls)) == (20, 1)


@pytest.mark.parametrize("config", [tiny.DECODER, tiny.SEQ2SEQ])
def test_a_users_dropout_is_off_as_it_is_in_an_evaluation(config):
    prefix = "decoder." if config is tiny.SEQ2SEQ else ""
    model = decodax.build(config.override({f"{prefix}block.feed_forward": own_layer.NoisyConfig()}))
    generator = decodax.Generator(model, defaults={"max_new_tokens": 6})
    first, second = generator.generate([[5, 6], [5, 6]])
    [expected] = decodax.Evaluator(None, [[5, 6]], [[7]], max_new_tokens=6)(model).hypotheses
    assert first == second and " ".join(map(str, first[0].tokens)) == expected
    [[scored]] = generator.score([[5, 6]], [first[0].tokens])
    assert scored.token_log_probs == pytest.approx(first[0].token_log_probs, abs=2e-5)


def _wait(k, length, steps=8):
    return np.asarray(decodax.mask_to_bias(np.arange(length)[None, None] < k + np.arange(steps)[None, :, None]))


def test_each_input_has_its_own_cross_attention_biases_in_every_interface():
    model = tiny.model(tiny.SEQ2SEQ)
    sources = [tiny.ids(length, seed=length).tolist() for length in (9, 40, 3, 5)]
    biases = [_wait(1, 9), 3 * tiny.normal(4, 1, 40), None, 3 * tiny.normal(4, 20, 5)]
    generator = decodax.Generator(model, tiny.tokenizer(), defaults={"num_beams": 2, "max_new_tokens": 8})
    results = [ranked[0] for ranked in generator.generate(sources, cross_attention_logit_biases=biases, slots=2)]
    for source, bias, result in zip(sources, biases, results, strict=True):
        given = {} if bias is None else {"cross_attention_logit_biases": bias[None]}
        log_probs = jax.nn.log_softmax(model(np.array([source]), np.array([[0, *result.tokens[:-1]]]), **given))
        np.testing.assert_allclose(result.token_log_probs, log_probs[0, np.arange(8), result.tokens], atol=2e-5)

    each = generator.generate_each(iter(sources), cross_attention_logit_biases=iter(biases), slots=2)
    assert [ranked[0] for ranked in each] == results
    scored = generator.score(sources, [one.tokens for one in results], cross_attention_logit_biases=biases)
    np.testing.assert_allclose(
        [one.token_log_probs for [one] in scored], [one.token_log_probs for one in results], atol=2e-5
    )
    assert "".join(generator.stream(sources[0], cross_attention_logit_biases=biases[0])) == results[0].text
    options = {"cross_attention_logit_biases": biases, "defaults": generator.defaults, "slots": 2}
    assert decodax.Evaluator(tiny.tokenizer(), sources, ["w5"] * 4, **options)(model).hypotheses == [
        one.text for one in results
    ]


@pytest.mark.parametrize(
    ("config", "bias", "message"),
    [
        (tiny.SEQ2SEQ, _wait(1, 3) == 0, "biases of input 0 are bool.*mask_to_bias"),
        (tiny.SEQ2SEQ, _wait(1, 4), r"must be \[4 or 1, target or 1, 3\], got \[1, 8, 4\]"),
        (tiny.SEQ2SEQ, _wait(1, 3, steps=7), "cover 7 steps, and 8 are needed"),
        (tiny.DECODER, _wait(1, 3), "no cross-attention"),
    ],
)
def test_biases_that_do_not_fit_are_refused(config, bias, message):
    with pytest.raises(ValueError, match=message):
        decodax.Generator(tiny.model(config)).generate([5, 6, 7], cross_attention_logit_biases=[bias], max_new_tokens=8)


def test_float_features_are_a_source_as_inputs_or_beside_prompts():
    model = tiny.model(tiny.CROSS)
    features = [tiny.normal(length, 16, seed=length) for length in (3, 40, 7)]
    prompts = [[4, 5, 6], [4], [4, 9]]
    generator = decodax.Generator(model, defaults={"num_beams": 2, "max_new_tokens": 5, "bos_token_id": 4})
    results = generator.generate(prompts, cross_attention_data=features, slots=2)
    for prompt, data, [result] in zip(prompts, features, results, strict=True):
        logits = model(np.array([prompt + result.tokens[:-1]]), cross_attention_data=data[None])[0, -5:]
        expected = jax.nn.log_softmax(logits)[np.arange(5), np.array(result.tokens)]
        np.testing.assert_allclose(result.token_log_probs, expected, atol=2e-5)
    assert generator.generate(features, decoder_prefixes=[[5, 6], None, [9]], slots=2) == results
    with pytest.raises(ValueError, match=r"input 0 has no source.*cross_attention_data"):
        generator.generate(prompts)
    with pytest.raises(ValueError, match=r"input 1 must be floats \[length, 16\]"):
        generator.generate([features[0], tiny.normal(3, 8)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Short(decodax.Greedy):
    max_new_tokens: int | None = 3
    repetition_penalty: float = 1.0


def test_a_subclasss_own_default_holds_until_an_option_replaces_it():
    generator = decodax.Generator(tiny.model(), defaults={"max_new_tokens": 5})
    lengths = [len(generator.generate([[3]], Short(), **options)[0][0].tokens) for options in ({}, {"max_length": 8})]
    assert lengths == [3, 7]


@pytest.mark.parametrize(("prompt", "options"), [([], {}), ([7], {"decoder_start_token_id": 3})])
def test_an_encoders_output_as_data_gives_what_its_source_does(prompt, options):
    model = tiny.model(tiny.SEQ2SEQ)
    generator = decodax.Generator(model, defaults={"max_new_tokens": 4} | options)
    [[expected]] = generator.generate([[5, 6, 7]], decoder_prefixes=[prompt])
    [[found]] = generator.generate([prompt], cross_attention_data=model.encode(np.array([[5, 6, 7]])))
    assert (found.tokens, found.score) == (expected.tokens, pytest.approx(expected.score, abs=2e-5))


def test_a_long_search_returns_to_python_now_and_then(monkeypatch):
    calls, advance = [], Lane.advance
    monkeypatch.setattr(Lane, "advance", lambda self: calls.append(1) or advance(self))
    # It comes back to grow after 128 steps, and then after every 256.
    assert (len(decodax.Generator(tiny.model()).generate([[5]])[0][0].tokens), len(calls)) == (512, 3)
