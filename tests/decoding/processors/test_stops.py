import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scripted
import tiny
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from scripted import EOS, A, B

import decodax
from decodax.decoding.processors.stops import stop_strings, stop_table
from decodax.decoding.vocabulary import vocabulary_of

WORDS = ("ab", "ba", "aab", "béa")
TOKENIZER = tiny.byte_tokenizer(*WORDS)
SPELLINGS = dict(zip(TOKENIZER.encode("abé").ids, [b"a", b"b", b"\xc3", b"\xa9"], strict=True))
SPELLINGS |= {256 + index: word.encode() for index, word in enumerate(WORDS)}


@given(
    strings=st.lists(st.text("abé", min_size=1, max_size=4), min_size=1, max_size=3),
    tokens=st.lists(st.sampled_from(list(SPELLINGS)), min_size=6, max_size=6),
    prefix_length=st.integers(1, 6),
)
def test_a_token_stops_exactly_when_a_string_ends_inside_it(strings, tokens, prefix_length):
    rule = stop_strings(stop_table(tuple(strings), vocabulary_of(TOKENIZER)))
    options = jnp.array([list(SPELLINGS)])
    context = decodax.Context(jnp.array([tokens]), jnp.array([prefix_length]), jnp.array([0]), None, None)
    state = rule.init(context)
    for length in range(prefix_length, 7):
        context = context.replace(step=jnp.array([length - prefix_length]))
        _, state = rule.update(jnp.zeros((1, 260)), state, context)
        text = b"".join(SPELLINGS[token] for token in tokens[:length])
        ends = [[text + piece[: size + 1] for size in range(len(piece))] for piece in SPELLINGS.values()]
        expected = [any(end.endswith(tuple(map(str.encode, strings))) for end in some) for some in ends]
        assert rule.stops(options, state, context)[0].tolist() == expected


def test_sentencepiece_tokens_spell_their_spaces_and_bytes():
    pieces = ["▁a", "a", "▁", "<0x0A>", "<0xC3>", "é"]
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({piece: index for index, piece in enumerate(pieces)}))
    steps = tokenizers.decoders
    made.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    made.add_special_tokens(["</s>"])
    assert vocabulary_of(made).spellings == [b" a", b"a", b" ", b"\n", b"\xc3", "é".encode(), b"</s>"]


@pytest.mark.parametrize("kind", [decodax.Greedy, decodax.Sampling, decodax.BeamSearch])
@pytest.mark.parametrize(
    ("options", "length", "reason"),
    [
        ({"stop_strings": ["zz", "3 w"]}, 3, "stop"),
        ({"stop_sequences": [[5, 5], [4, 5]], "eos_token_id": [1, 6]}, 4, "stop"),
        ({"stop_sequences": [[4, 5]], "eos_token_id": [1, 5]}, 4, "eos"),
        ({"processors": [decodax.stop_when(lambda tokens, context: (context.step == 5)[:, None])]}, 6, "stop"),
    ],
)
def test_each_strategy_ends_with_the_token_that_completes_a_stop(kind, options, length, reason):
    table = scripted.table_of(6, 40, lambda step, last: {2 + step: 1})
    hyps = scripted.search(table, kind(max_new_tokens=6, **options), tokenizer=tiny.tokenizer())
    assert (scripted.sequences(hyps), hyps.finish_reason[0, 0]) == ([list(range(2, 2 + length))], reason)


def test_many_stops_do_not_starve_the_beams():
    first = {**dict.fromkeys(range(4, 9), 0.15), A: 0.14, B: 0.11}
    table = scripted.table_of(5, 9, lambda step, last: first if step == 0 else {EOS if step == 4 else last: 1})
    config = decodax.BeamSearch(num_beams=2, num_return_sequences=2, max_new_tokens=5, early_stopping="never")
    hyps = scripted.search(table, config.override(eos_token_id=EOS, stop_sequences=[[token] for token in range(4, 9)]))
    scripted.assert_found(hyps, [(np.log(0.14) / 5, [A] * 4 + [EOS]), (np.log(0.11) / 5, [B] * 4 + [EOS])])


def test_wide_beams_under_stop_sequences_equal_brute_force():
    table, stops = scripted.random_table(1, 4, 3), [(1, 2), (0, 0, 0)]

    def stopped(tokens):
        return any((0, *tokens)[-len(stop) :] == stop for stop in stops)

    expected = [
        (
            sum(table[step, last, token] for step, (last, token) in enumerate(itertools.pairwise((0, *row)))) / size,
            list(row),
        )
        for size in range(1, 5)
        for row in itertools.product(range(3), repeat=size)
        if (size == 4 or stopped(row)) and not any(stopped(row[:end]) for end in range(1, size))
    ]
    config = decodax.BeamSearch(num_beams=81, num_return_sequences=81, max_new_tokens=4, stop_sequences=stops)
    hyps = scripted.search(table, config.override(early_stopping="never"))
    scripted.assert_found(hyps, sorted(expected, reverse=True))
    assert (hyps.lengths > 0).sum() == len(expected)


def test_stop_strings_need_a_tokenizer_and_a_sane_size():
    with pytest.raises(ValueError, match="needs a tokenizer"):
        decodax.sample(lambda *_: None, (), [[0]], config=decodax.Sampling(stop_strings="."), key=jax.random.key(0))
    with pytest.raises(ValueError, match="empty entry"):
        decodax.Greedy(stop_strings="")
    with pytest.raises(ValueError, match="2000 bytes in all, and the limit is 1024"):
        decodax.Greedy(stop_strings=["é" * 1000])
