import jax
import numpy as np
import optax
import own_layer
import pytest
import sacrebleu
import tiny
from flax import nnx

import decodax

SOURCES = [" ".join(f"w{token}" for token in tiny.ids(2 + index, seed=index) % 29 + 3) for index in range(13)]
SEARCH = decodax.BeamSearch(num_beams=2, max_new_tokens=30, eos_token_id=4)


def outputs(model, tokenizer):
    return [ranked[0] for ranked in decodax.Generator(model, tokenizer).generate(SOURCES, SEARCH, slots=1)]


@pytest.mark.parametrize("config", [tiny.DECODER, tiny.SEQ2SEQ])
def test_every_example_is_decoded_once_and_whole_and_the_cut_ones_are_counted(config):
    model, tokenizer = tiny.model(config), tiny.tokenizer()
    alone = outputs(model, tokenizer)
    texts = [result.text.removesuffix(" w4") for result in alone]
    references = texts[:7] + SOURCES[7:]

    def words(hypotheses, references):
        return len(" ".join(hypotheses + references).split())

    metrics = ["bleu", "chrf", "exact_match", words]
    result = decodax.Evaluator(tokenizer, SOURCES, references, SEARCH, metrics=metrics, slots=8)(model)
    assert result.hypotheses == texts
    assert result["cut"] == sum(one.finish_reason == "length" for one in alone) > 0
    assert (result["examples"], result["failed"], result["words"]) == (13, 0, words(texts, references))
    assert result["exact_match"] == pytest.approx(700 / 13)
    assert result["bleu"] == sacrebleu.corpus_bleu(texts, [references]).score
    assert result["chrf"] == sacrebleu.corpus_chrf(texts, [references]).score
    assert "tok:13a" in result.signatures["bleu"]


def test_evaluation_follows_training_without_compiling_or_harming_it(caplog):
    model = decodax.build(tiny.DECODER.override({"block.feed_forward": own_layer.NoisyConfig(), "block.dropout": 0.5}))
    optimizer = nnx.Optimizer(model, optax.adam(0.3), wrt=nnx.Param)
    evaluate = decodax.Evaluator(tiny.tokenizer(), SOURCES, SOURCES, SEARCH)

    @nnx.jit
    def train(model, optimizer):
        gradients = nnx.grad(lambda m: decodax.teacher_forced_loss(m, tiny.ids(4, 8), dropout_key=jax.random.key(0)))(
            model
        )
        optimizer.update(model, gradients)

    before = evaluate(model)
    train(model, optimizer)
    with jax.log_compiles():
        caplog.clear()
        after = evaluate(model)
        arrays = len(jax.live_arrays())
        assert after.hypotheses == evaluate(jax.device_put(model, jax.devices()[0])).hypotheses != before.hypotheses
        assert len(jax.live_arrays()) <= arrays
        assert not [record for record in caplog.records if record.getMessage().startswith("Compiling")]
    assert not model.blocks[0].feed_forward.dropout.deterministic
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model))


def test_eos_is_the_tokenizers_closing_token_and_a_missing_source_gets_no_output():
    evaluate = decodax.Evaluator(tiny.tokenizer(closing=True), ["w5", None], ["", "w6"], logit_bias={1: 99})
    result = evaluate(tiny.model(tiny.SEQ2SEQ))
    assert (result.hypotheses, result.finish_reasons, result.config.eos_token_id) == (["", ""], ["eos", ""], 1)


def test_ids_and_several_references_need_no_tokenizer():
    options = {"metrics": ["exact_match", "rouge"], "max_new_tokens": 2, "logit_bias": {7: 99}, "eos_token_id": 1}
    result = decodax.Evaluator(None, [[5], [6]], [[[9], [7, 7, 1]], [7, 8]], **options)(tiny.model())
    assert [result[name] for name in ("exact_match", "rouge1", "rouge2", "rougeL")] == [50, 75, 50, 75]


@pytest.mark.parametrize(
    ("arguments", "metrics", "message"),
    [
        ((["w5", "w6"], ["w5"]), "bleu", "2 sources and 1 references"),
        (([], []), "bleu", "no examples"),
        ((["w5"], ["w5"]), "blue", "did you mean 'bleu'"),
        ((["w5"], ["Привет"]), "rouge", "another script"),
        ((["w5"], ["w5"]), [lambda *_: {"cut": 1}], "two figures"),
    ],
)
def test_a_mistake_is_named(arguments, metrics, message):
    with pytest.raises(ValueError, match=message):
        decodax.Evaluator(tiny.tokenizer(), *arguments, metrics=metrics, max_new_tokens=2)(tiny.model())


@pytest.mark.parametrize("options", [{}, {"skip_special_tokens": False}])
def test_words_in_the_wrong_gap_do_not_match(options):
    tokenizer = tiny.tokenizer(closing=True)
    tokenizer.add_special_tokens(["w30", "w31"])
    answer = [30, 5, 31, 6, 1]
    evaluate = decodax.Evaluator(
        tokenizer, ["w7"] * 2, [answer, [30, 5, 6, 31, 1]], metrics="exact_match", **tiny.forcing(answer), **options
    )
    found = evaluate(tiny.model(tiny.SEQ2SEQ))
    assert (found["exact_match"], found.hypotheses[0]) == (50, "w30 w5 w31 w6")
