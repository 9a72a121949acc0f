import jax
import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import decodax
from decodax.decoding.vocabulary import vocabulary_of
from decodax.runtime.text.joins import Prompt, continued, settled, text_after

TOKENIZERS = [tiny.byte_level, tiny.metaspace, tiny.pieces]
PARTS = [" ", " ", "the", " cat", "s", "at", "t", "n't", "'", "ve", ".", " .", "2027", "\n", "猫", "犬", "é"]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=14).map("".join)


def ids_of(tokenizer, *names):
    return tokenizer.convert_tokens_to_ids(list(names))


@pytest.mark.parametrize("make", TOKENIZERS)
@settings(max_examples=300)
@given(text=TEXTS, data=st.data())
def test_the_prefixs_text_and_the_results_are_the_whole_and_the_streams_pieces_join(make, text, data):
    tokenizer = make()
    vocabulary = vocabulary_of(tokenizer)
    ids = tokenizer(text, verbose=False).input_ids
    cut = data.draw(st.integers(0, len(ids)))
    prefix, tokens = ids[:cut], ids[cut:]
    before = text_after(vocabulary, [], prefix, True)
    result = text_after(vocabulary, prefix, tokens, True)
    whole = tokenizer.decode(ids, skip_special_tokens=True)
    assert whole.endswith(result)
    # Only half a character, or a space that the clean-up removes, can be taken back from a prefix.
    assert whole.removesuffix(result).startswith(settled(vocabulary, before))
    assert before + result == whole or not whole.startswith(before)

    sent = ""
    for count in range(len(tokens) + 1):
        sent += settled(vocabulary, text_after(vocabulary, prefix, tokens[:count], True))[len(sent) :]
    assert result.startswith(sent)


@pytest.mark.parametrize("make", [tiny.byte_level, tiny.pieces])
@settings(max_examples=100)
@given(first=TEXTS, second=TEXTS)
def test_a_text_after_a_prompt_gives_the_joined_text_whether_the_prompt_is_text_or_ids(make, first, second):
    tokenizer = make()
    prompt = "the" + first
    ids = tokenizer(prompt).input_ids
    assert (
        continued(vocabulary_of(tokenizer), Prompt(ids, prompt, True), second) == tokenizer(prompt + second).input_ids
    )
    whole = continued(vocabulary_of(tokenizer), Prompt(ids), second)
    assert whole[: len(ids)] == ids and tokenizer.decode(whole, skip_special_tokens=True) == prompt + second


def generated(generator, item, tokens, prefix=None, **options):
    """The text of these tokens, which a stream must give too."""
    options |= tiny.forcing(tokens)
    [[result]] = generator.generate([item], decoder_prefixes=[prefix], **options)
    assert result.tokens == tokens
    assert "".join(generator.stream(item, decoder_prefix=prefix, **options)) == result.text
    return result.text


@pytest.mark.parametrize(("piece", "text"), [("▁s", " s"), ("s", "s")])
def test_an_output_is_written_after_its_prompt(piece, text):
    generator = decodax.Generator(tiny.model(tiny.WIDE_DECODER), tiny.pieces())
    assert generated(generator, "the cat", ids_of(tiny.pieces(), piece)) == text


def test_an_output_is_written_after_its_decoder_prefix_with_the_tokenizers_clean_up():
    tokenizer = tiny.metaspace()
    generator = decodax.Generator(tiny.model(tiny.WIDE_SEQ2SEQ), tokenizer)
    assert generated(generator, "the", ids_of(tokenizer, "▁ist", "▁wunderbar."), "Das Haus") == " ist wunderbar."
    assert generated(generator, "the", ids_of(tokenizer, "▁2027", "▁", ".")) == "2027."
    assert generated(generator, "the", ids_of(tokenizer, "▁it", "▁", "n", "'", "t")) == "itn't"


def test_special_tokens_can_be_kept():
    tokenizer = tiny.metaspace()
    generator = decodax.Generator(tiny.model(tiny.WIDE_SEQ2SEQ), tokenizer)
    tokens = ids_of(tokenizer, "<extra_id_0>", "▁cat", "<extra_id_1>", "</s>")
    assert generated(generator, "the", tokens) == "cat"
    assert generated(generator, "the", tokens, skip_special_tokens=False) == "<extra_id_0> cat<extra_id_1></s>"


@pytest.mark.parametrize(("data", "text"), [("猫犬".encode()[:5], "猫\ufffd"), (b"\xc3\xa9\xff\xc3\xa9", "é\ufffdé")])
def test_a_broken_character_spares_its_neighbours(data, text):
    generator = decodax.Generator(tiny.model(tiny.WIDE_DECODER), tiny.pieces())
    assert generated(generator, "the", ids_of(tiny.pieces(), *(f"<0x{byte:02X}>" for byte in data))) == text


def log_prob(model, ids):
    """Of the last token."""
    return float(jax.nn.log_softmax(model(np.array([ids[:-1]])))[0, -1, ids[-1]])


@pytest.mark.parametrize(
    ("make", "prompt", "text"),
    [
        (tiny.pieces, "the ca", "t"),
        (tiny.pieces, "the cat", "s"),
        (tiny.byte_level, "the ", "cat"),
        (tiny.byte_level, "the", " cat"),
    ],
)
def test_a_continuation_is_scored_from_the_first_token_that_its_prompt_lacks(make, prompt, text):
    model = tiny.model(tiny.WIDE_DECODER)
    whole = make()(prompt + text).input_ids
    [[result, empty]] = decodax.Generator(model, make()).score(prompt, [[text, ""]])
    assert (result.text, result.tokens, empty.tokens) == (text, whole[-1:], [])
    assert result.score == pytest.approx(log_prob(model, whole), abs=2e-5)


def test_a_continuation_that_swallows_its_prompt_follows_the_start_token():
    model = tiny.model(tiny.WIDE_DECODER)
    [[result]] = decodax.Generator(model, tiny.byte_level(), defaults={"bos_token_id": 0}).score("t", "he")
    assert result.score == pytest.approx(log_prob(model, [0, *ids_of(tiny.byte_level(), "the")]), abs=2e-5)
    with pytest.raises(ValueError, match="continuation 0 of input 0 merges with the whole prompt"):
        decodax.Generator(model, tiny.byte_level()).score("t", "he")
