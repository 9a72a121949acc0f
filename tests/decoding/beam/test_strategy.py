"""The rules and diverse search, each against a plain-Python search."""

import math

import numpy as np
import pytest
import scripted
import tiny
from scripted import EOS

import decodax

STEPS, VOCAB = 7, 6
PREFIXES = ([0], [3, 4, 0])


def extended(table, live, bonus=lambda token: 0):
    options = [
        (total + table[len(tokens), tokens[-1] if tokens else 0, token] + bonus(token), [*tokens, token])
        for total, tokens in live
        for token in range(VOCAB)
    ]
    return sorted((option for option in options if option[0] > -math.inf), reverse=True)


def by_axlearn(table, width, divisor, prefix_length):
    live, finished = [(0.0, [])], []
    for length in range(1, STEPS + 1):
        options = extended(table, live)
        ended = [
            (total / divisor(length + prefix_length - 1), tokens) for total, tokens in options if tokens[-1] == EOS
        ]
        finished = sorted(finished + ended, reverse=True)[:width]
        live = [option for option in options if option[1][-1] != EOS][:width]
        if len(finished) == width and finished[-1][0] > live[0][0] / divisor(STEPS + prefix_length):
            break
    return finished, [(total / divisor(length + prefix_length - 1), tokens) for total, tokens in live]


def by_ctranslate2(table, width, alpha, patience, wanted):
    live, finished, top_ended = [(0.0, [])], [], False
    for length in range(1, STEPS + 1):
        options = extended(table, live)
        finished += [(s / length**alpha, t) for s, t in options[:width] if t[-1] == EOS or length == STEPS]
        live, top_ended = [one for one in options if one[1][-1] != EOS][:width], top_ended or options[0][1][-1] == EOS
        if len(finished) >= round(width * patience) if alpha else top_ended and len(finished) >= wanted:
            break
    return sorted(finished, reverse=True)[:wanted]


def by_groups(table, groups, size, penalty):
    live, finished = [[(0.0, [])] for _ in range(groups)], [[] for _ in range(groups)]
    for length in range(1, STEPS + 1):
        taken = []
        for group in range(groups):
            options = extended(table, live[group], lambda token, taken=taken: -penalty * taken.count(token))
            ended = [(s / length, t) for s, t in options[:size] if t[-1] == EOS or length == STEPS]
            finished[group] = sorted(finished[group] + ended, reverse=True)[:size]
            live[group] = [option for option in options if option[1][-1] != EOS][:size]
            taken += [tokens[-1] for _, tokens in live[group]]
            if live[group] and len(finished[group]) == size and live[group][0][0] / length <= finished[group][-1][0]:
                live[group] = []
    return sorted((one for group in finished for one in group), reverse=True)


def search_of(**fields):
    return decodax.BeamSearch(**{"max_new_tokens": STEPS, "eos_token_id": EOS} | fields)


@pytest.mark.parametrize(
    ("width", "form", "divisor"),
    [
        (1, "power", lambda n: n**0.7),
        (3, "gnmt", lambda n: ((5 + n) / 6) ** 0.7),
        (2, lambda n, alpha: 1 + alpha * n, lambda n: 1 + 0.7 * n),
    ],
)
def test_axlearns_rule_lets_any_beam_finish_and_counts_the_prefix(width, form, divisor):
    fields = {"length_penalty": 0.7, "length_penalty_form": form, "return_live": True}
    config = search_of(rule="axlearn", num_beams=width, num_return_sequences=width, **fields)
    for seed in range(20):
        hyps = scripted.search(table := scripted.random_table(seed, STEPS, VOCAB), config, PREFIXES)
        for row, prefix in enumerate(PREFIXES):
            finished, live = by_axlearn(table, width, divisor, len(prefix))
            scripted.assert_found(hyps, finished, row)
            scripted.assert_found(hyps.live, live, row)


def test_when_axlearns_rule_finishes_nothing_only_a_generator_gives_the_live_beams():
    config = search_of(rule="axlearn", num_beams=2, min_new_tokens=STEPS, return_live=True)
    hyps = tiny.search(tiny.model(), [[5, 6]], config)
    assert hyps.finish_reason.tolist() == [["empty"]]
    results = decodax.Generator(tiny.model()).generate([[5, 6]], config)[0]
    assert [(result.finish_reason, result.live) for result in results] == [("length", None), *[("length", True)] * 2]
    assert [result.tokens for result in results[1:]] == scripted.sequences(hyps.live)
    assert results[0].tokens == results[1].tokens


@pytest.mark.parametrize("patience", [1, 2])
def test_ctranslate2s_rule_counts_finished_sequences_and_renormalises_after_bans(patience):
    fields = {"num_beams": 3, "num_return_sequences": 2, "patience": patience, "suppress_tokens": [4]}
    configs = tuple(search_of(rule="ctranslate2", length_penalty=alpha, **fields) for alpha in (0, 1))
    for seed in range(20):
        hyps = scripted.search(table := scripted.random_table(seed, STEPS, VOCAB), configs, PREFIXES)
        table[:, :, 4] = -np.inf
        table -= np.log(np.exp(table).sum(axis=2, keepdims=True))
        for alpha in (0, 1):
            scripted.assert_found(hyps, by_ctranslate2(table, 3, alpha, patience, 2), alpha)


@pytest.mark.parametrize(("groups", "size"), [(2, 2), (4, 1)])
def test_later_groups_shun_the_tokens_of_earlier_ones(groups, size):
    fields = {"num_beams": 4, "num_return_sequences": 4, "num_beam_groups": groups}
    configs = tuple(search_of(diversity_penalty=penalty, **fields) for penalty in (0.37, 3.1))
    for seed in range(20):
        hyps = scripted.search(table := scripted.random_table(seed, STEPS, VOCAB), configs, PREFIXES)
        for row, config in enumerate(configs):
            scripted.assert_found(hyps, by_groups(table, groups, size, config.diversity_penalty), row)


def test_another_rules_option_is_an_error_unless_it_is_the_checkpoints():
    with pytest.raises(ValueError, match="patience belongs to rule='ctranslate2'"):
        decodax.BeamSearch(patience=2)
    generator = decodax.Generator(tiny.model(), defaults={"early_stopping": True, "num_beams": 2})
    assert generator.generate([[5]], rule="axlearn", max_new_tokens=2)[0][0].finish_reason == "length"
