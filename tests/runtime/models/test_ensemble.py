import foreign
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scripted
import tiny

import decodax

SOURCES = [[5, 6, 7], [9], [3, 4, 8]]


def translator_log_probs(source, tokens):
    ids, _ = decodax.pad_prefixes([[0, *tokens]], width=8)
    return np.asarray(jax.nn.log_softmax(tiny.full_pass(tiny.model(tiny.SEQ2SEQ), np.array([source]), ids)))[
        0, len(tokens)
    ]


@pytest.mark.parametrize("weights", [[1.0, 0.4], [1.0, -0.5]])
def test_fusion_and_contrast_search_the_weighted_sum_without_renormalising(weights):
    language = foreign.recurrent()
    generator = decodax.Generator(decodax.Ensemble([tiny.model(tiny.SEQ2SEQ), language.model], weights))
    results = generator.generate(SOURCES, num_beams=3, max_new_tokens=5, eos_token_id=1, slots=2)
    scored = generator.score(SOURCES, [ranked[0].tokens for ranked in results])
    for source, [result], [again] in zip(SOURCES, results, scored, strict=True):

        def fused(tokens, source=source):
            own = foreign.log_probs(language, [0], [*tokens, 0])[-1]
            return (weights[0] * translator_log_probs(source, tokens) + weights[1] * own).tolist()

        score, tokens = scripted.beam_by_lists(fused, 3, 5, (1,), 1.0, False)[0]
        assert (result.tokens, result.score) == (tokens, pytest.approx(score, abs=2e-5))
        assert again.score == pytest.approx(score * len(tokens), abs=1e-4)


def test_a_model_with_itself_is_that_model_also_with_drafts():
    model = tiny.model()
    [[alone]] = decodax.Generator(model).generate([5, 6, 5], max_new_tokens=8)
    twice = decodax.Generator(decodax.Ensemble([model, model]))
    [[found]] = twice.generate([5, 6, 5], max_new_tokens=8, prompt_lookup_num_tokens=2)
    assert (found.tokens, found.score) == (alone.tokens, pytest.approx(alone.score, abs=2e-5))


def constant(probabilities):
    return decodax.StepModel(params=jnp.log(jnp.array(probabilities)), init=_no_cache, step=_own_params, vocab_size=3)


def _no_cache(*_):
    return ()


def _own_params(params, encoded, token, cache):
    return params, cache


@pytest.mark.parametrize(
    ("weight", "options", "token", "probability"),
    [(0, {}, 0, 0.6), (-1, {}, 2, 0.1 / 0.2), (1, {}, 1, 0.24), (1, {"normalize": True}, 1, 0.24 / 0.26)],
)
def test_a_ban_holds_unless_its_weight_is_zero(weight, options, token, probability):
    ensemble = decodax.Ensemble([constant([0.6, 0.3, 0.1]), constant([0, 0.8, 0.2])], [1, weight])
    [[result]] = decodax.Generator(ensemble).generate([[0]], max_new_tokens=1, **options)
    assert (result.tokens, result.score) == ([token], pytest.approx(np.log(probability), abs=1e-6))


@pytest.mark.parametrize(
    ("models", "weights", "message"),
    [
        (lambda: [], None, "at least one"),
        (lambda: [tiny.model(), constant([1.0, 0, 0])], None, r"one vocabulary size, got \[3, 32\]"),
        (lambda: [tiny.model()], [1, 2], "1 finite numbers"),
    ],
)
def test_models_that_do_not_fit_together_are_refused(models, weights, message):
    with pytest.raises(ValueError, match=message):
        decodax.Ensemble(models(), weights)
