import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import decodax


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True}, {"num_beams": 3}, {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.0}],
)
def test_pieces_arrive_early_and_join_into_what_generate_gives(options):
    generator = decodax.Generator(
        tiny.model(), tiny.tokenizer(), defaults={"max_new_tokens": 30, "eos_token_id": [1, 2]}
    )
    options, early = options | ({"seed": 0} if "do_sample" in options else {}), 0
    for prompt in tiny.ids(12, 3).tolist():
        pieces, text = generator.stream(prompt, **options), ""
        for piece in pieces:
            text, early = text + piece, early + (not pieces.results)
            assert piece
        assert pieces.results == generator.generate(prompt, **options)[0]
        assert text == pieces.results[0].text
    assert early


def test_a_character_is_never_split():
    tokenizer = tiny.byte_tokenizer()
    script = np.array(tokenizer.encode("aé🙂語").ids)
    force = decodax.stateless(lambda scores, context: scores.at[0, jnp.asarray(script)[context.step[0]]].add(100))
    generator = decodax.Generator(tiny.model(tiny.DECODER.override(vocab_size=256)), tokenizer)
    assert list(generator.stream("x", max_new_tokens=10, processors=[force])) == list("aé🙂語")
    assert list(generator.stream("x", max_new_tokens=9, processors=[force])) == list("aé🙂\ufffd")


def test_what_cannot_be_one_text_is_refused_at_once():
    generator = decodax.Generator(tiny.model(), tiny.tokenizer())
    with pytest.raises(ValueError, match="one input, got 2"):
        generator.stream(["w3", "w4"])
    with pytest.raises(ValueError, match="one sample"):
        generator.stream("w3", do_sample=True, num_return_sequences=2)
