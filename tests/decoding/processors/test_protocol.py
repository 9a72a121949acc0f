import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scripted
import tiny
from hypothesis import given
from hypothesis import strategies as st
from scripted import EOS, A, B

import decodax
from decodax.decoding.planning import make_plan
from decodax.decoding.processors.builtin import stages_of

SCORES = tiny.normal(5)


def banning(*tokens):
    return np.where(np.isin(np.arange(5), tokens), -np.inf, SCORES)


def only(token):
    return np.where(np.arange(5) == token, 0, -np.inf)


def repeats(row, size):
    grams = {tuple(row[start : start + size]) for start in range(len(row) - size + 1)}
    return [token for token in range(5) if tuple([*row, token][-size:]) in grams]


WORDS = [[EOS], [0], [2, 3], [0, 0, 4], [3, 1]]
RULES = [
    (
        {"repetition_penalty": 1.5},
        lambda row, step: [s * (1.5 if s < 0 else 1 / 1.5) if t in row else s for t, s in enumerate(SCORES)],
    ),
    (
        {"presence_penalty": 0.5, "frequency_penalty": 2, "logit_bias": {0: 3, 4: -1}},
        lambda row, step: (
            SCORES
            + np.array([3, 0, 0, 0, -1])
            - [0.5 * (n > 0) + 2 * n for n in map(row[len(row) - step :].count, range(5))]
        ),
    ),
    ({"no_repeat_ngram_size": 1}, lambda row, step: banning(*row)),
    ({"no_repeat_ngram_size": 3}, lambda row, step: banning(*repeats(row, 3))),
    ({"no_repeat_ngram_size": 20}, lambda row, step: SCORES),
    ({"bad_words_ids": WORDS}, lambda row, step: banning(*(w[-1] for w in WORDS[1:] if [*row, w[-1]][-len(w) :] == w))),
    ({"min_new_tokens": 2}, lambda row, step: banning(EOS) if step < 2 else SCORES),
    ({"min_length": 4}, lambda row, step: banning(EOS) if len(row) < 4 else SCORES),
    ({"forced_bos_token_id": 3}, lambda row, step: only(3) if len(row) == 1 else SCORES),
    ({"forced_eos_token_id": 4}, lambda row, step: only(4) if step == 2 else SCORES),
    ({"suppress_tokens": [0, 4]}, lambda row, step: banning(0, 4)),
    ({"begin_suppress_tokens": [2]}, lambda row, step: banning(2) if step == 0 else SCORES),
    (
        {"begin_suppress_tokens": [2], "forced_bos_token_id": 3},
        lambda row, step: only(3) if len(row) == 1 else banning(2) if step == (len(row) - step == 1) else SCORES,
    ),
]
tokens = st.sampled_from([0, 0, 2, 3])


@jax.jit
def processed(plan, context):
    processor = stages_of(plan)
    return processor.before_temperature(jnp.tile(SCORES, (4, 1)), processor.init(context), context)[0]


@pytest.mark.parametrize(("fields", "rule"), RULES)
@given(
    rows=st.lists(
        st.tuples(st.lists(tokens, min_size=1, max_size=7), st.lists(tokens, max_size=2)), min_size=4, max_size=4
    )
)
def test_each_option_follows_its_definition_and_never_sees_padding(fields, rule, rows):
    plan, settings = make_plan([decodax.Greedy(max_new_tokens=3, eos_token_id=EOS, **fields)] * 4)
    history, _ = decodax.pad_prefixes([prefix + new for prefix, new in rows], width=10, pad_id=EOS)
    prefix_length, step = np.array([[len(part) for part in row] for row in rows]).T
    found = processed(plan, decodax.Context(history, prefix_length, step, np.ones(4, bool), settings))
    np.testing.assert_allclose(found, [rule(prefix + new, len(new)) for prefix, new in rows], rtol=1e-6)


@pytest.mark.parametrize("kind", [decodax.Greedy, decodax.BeamSearch])
def test_a_bigram_ban_breaks_a_loop(kind):
    table = scripted.table_of(6, 5, lambda step, last: {B if last == A else A: 0.9, 4: 0.06, 0: 0.04})
    assert scripted.sequences(scripted.search(table, kind(max_new_tokens=6)))[0] == [A, B] * 3
    found = scripted.sequences(scripted.search(table, kind(max_new_tokens=6, no_repeat_ngram_size=2)))[0]
    assert len(set(itertools.pairwise([0, *found]))) == 6


def test_an_eos_that_the_limit_forced_is_reported_as_length():
    tables = np.stack([scripted.table_of(3, 4, lambda step, last, t=t: {t: 0.9, B + EOS - t: 0.1}) for t in (B, EOS)])
    config = decodax.Greedy(max_new_tokens=3, eos_token_id=EOS, forced_eos_token_id=EOS)
    hyps = scripted.search(tables, config, [[0], [0]])
    assert (scripted.sequences(hyps), hyps.finish_reason.tolist()) == ([[B, B, EOS]], [["length"], ["eos"]])


def test_a_short_row_beside_a_long_one_keeps_its_solo_scores():
    config = decodax.BeamSearch(max_new_tokens=6, eos_token_id=0, pad_token_id=0, repetition_penalty=1.5)
    together, alone = (tiny.search(tiny.model(), rows, config) for rows in ([[5], list(range(8, 16))], [[5]]))
    np.testing.assert_allclose(together.scores[0], alone.scores[0], rtol=1e-5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bonus(decodax.Config):
    token: int


@decodax.build_processor.register
def _(config: Bonus):
    return decodax.stateless(lambda scores, context: scores.at[:, config.token].add(2.0))


def test_a_users_processor_changes_the_choice_but_not_the_log_probs():
    table = scripted.table_of(1, 4, lambda step, last: {A: 0.8, B: 0.2})
    greedy = scripted.search(table, decodax.Greedy(max_new_tokens=1, processors=[Bonus(token=B)]))
    beam = scripted.search(table, decodax.BeamSearch(max_new_tokens=1, processors=[Bonus(token=B)]))
    assert scripted.sequences(greedy) == scripted.sequences(beam) == [[B]]
    found = [greedy.scores[0, 0], beam.token_log_probs[0, 0, 0], beam.scores[0, 0] - 2]
    np.testing.assert_allclose(found, np.log(0.2), rtol=1e-5)
