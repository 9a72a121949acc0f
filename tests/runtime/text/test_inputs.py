import pytest
import tiny

import decodax


def read(config, tokenizer, item, **options):
    """The source and the decoder's prefix that an input becomes."""
    [request] = decodax.Generator(tiny.model(config), tokenizer).prepare_one([item], None, **options)[1].requests
    return None if request.source is None else request.source.tolist(), request.prefix


@pytest.mark.parametrize(("prompt", "prefix"), [("the cat", "s"), ("the ca", "t sat")])
def test_a_decoder_prefix_is_tokenised_with_its_prompt(prompt, prefix):
    expected = tiny.pieces()(prompt + prefix).input_ids
    assert read(tiny.WIDE_DECODER, tiny.pieces(), prompt, decoder_prefix=prefix) == (None, expected)


@pytest.mark.parametrize(
    ("text", "ids", "expected"),
    [("w7", [7], [0, 3, 7]), ("w3 w7", [3, 7], [0, 3, 7]), ("<pad> w7", [0, 7], [0, 7]), ("", [], [0])],
)
def test_a_forced_first_token_precedes_a_decoder_prefix_of_text_and_of_ids_alike(text, ids, expected):
    for prefix in (text, ids):
        assert read(tiny.SEQ2SEQ, tiny.tokenizer(), "w5", decoder_prefix=prefix, forced_bos_token_id=3)[1] == expected


@pytest.mark.parametrize("text", ["the cat " * 9, "sat " * 12])
def test_a_model_without_positions_is_cut_to_its_tokenizers_length(text):
    tokenizer = tiny.metaspace()
    assert read(tiny.WIDE_SEQ2SEQ, tokenizer, text, truncate=True)[0] == tokenizer(text, truncation=True).input_ids
    assert len(read(tiny.WIDE_SEQ2SEQ, tokenizer, text)[0]) > 12


def test_special_tokens_can_be_left_out_of_a_text_and_are_never_added_to_ids():
    expected = tiny.pieces()("<s>the", add_special_tokens=False).input_ids
    assert read(tiny.WIDE_DECODER, tiny.pieces(), "<s>the", add_special_tokens=False)[1] == expected
    assert read(tiny.WIDE_DECODER, tiny.pieces(), "<s>the")[1] == [1, *expected]
    with pytest.raises(ValueError, match="input 0 is token ids"):
        read(tiny.WIDE_DECODER, tiny.pieces(), [5], add_special_tokens=True)
