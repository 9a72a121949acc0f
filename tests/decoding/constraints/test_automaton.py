import re

import numpy as np
import pytest
import scripted
import tiny
from hypothesis import given
from hypothesis import strategies as st
from scripted import EOS

import decodax

WORDS = st.lists(st.lists(st.sampled_from([0, 2, 3]), min_size=1, max_size=3).map(tuple), min_size=1, max_size=3)


def holds(tokens, phrase):
    return any(tuple(tokens[start : start + len(phrase)]) == phrase for start in range(len(tokens)))


def beams(constraint, width, steps, **fields):
    fields |= {"max_new_tokens": steps, "eos_token_id": EOS, "early_stopping": "never", "constraint": constraint}
    return decodax.BeamSearch(num_beams=width, num_return_sequences=width, **fields)


def test_three_choices_fill_three_of_eight_slots_in_their_true_order():
    table, choices = scripted.random_table(0, 4, 9), [[5, 6], [5, 7], [8]]
    hyps = scripted.search(table, beams(decodax.Choices(choices), 8, 4))
    scripted.assert_found(
        hyps, [one for one in scripted.brute_force(table, [EOS], 1) if one[1][:-1] in choices and one[1][-1] == EOS]
    )
    assert hyps.finish_reason.tolist() == [["eos"] * 3 + ["empty"] * 5]
    assert not np.isnan(hyps.scores).any() and not np.isnan(hyps.token_log_probs).any()


@pytest.mark.parametrize("kind", [decodax.Choices, decodax.Phrases])
@given(words=WORDS, seed=st.integers(0, 99))
def test_a_search_wide_enough_finds_what_brute_force_does(kind, words, seed):
    def allowed(tokens):
        text = tuple(tokens[:-1] if tokens[-1] == EOS else tokens)
        return text in words if kind is decodax.Choices else all(holds(text, word) for word in words)

    table = scripted.random_table(seed, 4, 4)
    expected = [one for one in scripted.brute_force(table, [EOS], 1) if allowed(one[1])]
    hyps = scripted.searched(table, beams(kind(words), 128, 4))
    scripted.assert_found(hyps, expected)
    assert sum(reason in ("eos", "length") for reason in hyps.finish_reason[0]) == len(expected)
    assert expected or hyps.finish_reason[0, 0] == "dead_end"


def test_many_choices_of_one_node_are_all_allowed_and_no_others():
    choices = [[token, token + 1] for token in range(2, 100, 2)]
    hyps = scripted.search(scripted.random_table(0, 3, 101), beams(decodax.Choices(choices), 64, 3))
    assert sorted(filter(None, scripted.sequences(hyps))) == [[*choice, EOS] for choice in choices]


def test_a_narrow_beam_places_an_unlikely_phrase_where_it_fits_and_not_only_at_the_limit():
    def rule(step, last):
        return {EOS: 0.9, 2: 0.1} if step > 2 else {2: 0.6, 3: 0.39, 4: 0.01} if step == 1 else {2: 0.6, 3: 0.4}

    hyps = scripted.search(scripted.table_of(9, 5, rule), beams(decodax.Phrases([[4]]), 2, 9))
    assert scripted.sequences(hyps)[0] == [2, 4, 2, EOS]


@pytest.mark.parametrize("kind", [decodax.Greedy, decodax.Sampling, decodax.BeamSearch])
def test_each_input_has_its_own_constraint_and_an_unmet_one_is_a_dead_end(kind):
    constraints = [decodax.Choices(["w9 w8", "w7"]), decodax.Phrases(["w20 w21", "w22"]), None]
    constraints += [decodax.Regex("w1[0-9]( w3){2}"), decodax.Choices([[5] * 9]), decodax.Phrases([[5] * 9])]
    configs = [kind(constraint=one, max_new_tokens=6, eos_token_id=EOS) for one in constraints]
    generator, seed = decodax.Generator(tiny.model(), tiny.tokenizer()), 0 if kind is decodax.Sampling else None
    found = [ranked[0] for ranked in generator.generate(["w5"] * 6, configs, seed=seed, slots=2)]
    assert found[0].text in (" w9 w8", " w7") and "w20 w21" in found[1].text and "w22" in found[1].text
    assert found[2].tokens == generator.generate(["w5"] * 3, configs[2], seed=seed)[2][0].tokens
    assert re.fullmatch(" w1[0-9] w3 w3", found[3].text)
    assert [result.finish_reason == "dead_end" for result in found] == [False] * 4 + [True] * 2


def test_a_forced_first_token_comes_before_the_constrained_text():
    hyps = scripted.search(
        scripted.random_table(0, 4, 9), beams(decodax.Choices([[5, 6]]), 2, 4, forced_bos_token_id=2)
    )
    assert scripted.sequences(hyps) == [[2, 5, 6, EOS], []]


@pytest.mark.parametrize("tokenizer", [tiny.pieces, tiny.byte_level, tiny.metaspace])
@pytest.mark.parametrize("prefix", [None, "the"])
def test_a_choice_is_the_very_text_at_the_start_of_a_text_and_within_one(tokenizer, prefix):
    generator = decodax.Generator(tiny.model(tiny.WIDE_SEQ2SEQ), tokenizer(), defaults={"eos_token_id": 287})
    choices = ["cat", "the cat"] if prefix is None else ["cat", " cat"]
    options = {"num_beams": 2, "num_return_sequences": 2, "max_new_tokens": 8, "decoder_prefixes": [prefix]}
    results = generator.generate("the", constraint=decodax.Choices(choices), **options)[0]
    assert {result.text for result in results} == set(choices)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: decodax.Choices(["w5 unknown"]), "cannot write"),
        (lambda: decodax.Choices([[5, 32]]), "outside the vocabulary"),
        (lambda: decodax.Phrases([[EOS]]), "holds an EOS id"),
    ],
)
def test_a_constraint_that_cannot_be_kept_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        decodax.Generator(tiny.model(), tiny.tokenizer()).generate("w5", constraint=make(), eos_token_id=EOS)
