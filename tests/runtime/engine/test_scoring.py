import numpy as np
import pytest
import reference
import scipy.special
import tiny
import tokenizers

import decodax


def test_any_number_of_continuations_score_as_in_a_full_pass_in_the_order_given():
    model, random = tiny.model(), np.random.default_rng(0)
    prompts = [tiny.ids(length, seed=length).tolist() for length in (3, 1, 9, 5, 4)]
    wanted = [[random.integers(0, 32, random.integers(9)).tolist() for _ in range(count)] for count in (40, 1, 3, 4, 3)]
    for prompt, rows, results in zip(prompts, wanted, decodax.Generator(model).score(prompts, wanted), strict=True):
        assert [result.tokens for result in results] == rows
        for row, result in zip(rows, results, strict=True):
            log_probs = scipy.special.log_softmax(reference.decoder(model, prompt + row), axis=1)
            expected = [log_probs[len(prompt) - 1 + step, token] for step, token in enumerate(row)]
            np.testing.assert_allclose([*result.token_log_probs, result.score], [*expected, sum(expected)], atol=5e-5)


def test_a_target_text_ends_with_eos_and_scores_what_generating_it_did():
    generator = decodax.Generator(tiny.model(tiny.SEQ2SEQ), tiny.tokenizer(closing=True), defaults={"eos_token_id": 1})
    options = {"max_new_tokens": 4, "forced_eos_token_id": 1, "suppress_tokens": [0, 2]}
    [[generated]] = generator.generate("w5 w6", **options)
    [[scored]] = generator.score("w5 w6", generated.text)
    assert (scored.text, scored.tokens, scored.finish_reason) == (generated.text, generated.tokens, "eos")
    np.testing.assert_allclose(scored.token_log_probs, generated.token_log_probs, atol=2e-5)


def test_a_continuation_is_tokenised_as_it_is_after_its_prompt():
    made = tokenizers.Tokenizer(tokenizers.models.BPE({"_": 0, "a": 1, "b": 2}, []))
    made.normalizer = tokenizers.normalizers.Prepend("_")
    assert decodax.Generator(tiny.model(), made).score("a", "b")[0][0].tokens == [2]


@pytest.mark.parametrize(
    ("continuations", "message"),
    [
        ([[1], [2]], "2 entries for 1 inputs"),
        ([[[1], [32]]], "continuation 1 of input 0 holds 32"),
        ([[1] * 16], "16 positions"),
    ],
)
def test_bad_continuations_are_refused_by_name(continuations, message):
    with pytest.raises(ValueError, match=message):
        decodax.Generator(tiny.model(tiny.DECODER.override(max_positions=16))).score([[3, 4]], continuations)
