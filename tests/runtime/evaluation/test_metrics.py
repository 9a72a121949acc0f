import pytest
import tiny

import decodax
from decodax.runtime.evaluation.metrics import build_metric


def bleu(hypotheses, references, tokenizer=None):
    return build_metric("bleu", [[text] for text in references], references, tokenizer)(hypotheses)


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [
        ("今天天气很好。", "zh"),
        ("我用 Python 和 TensorFlow 写程序。", "zh"),
        ("今日はとてもいい天気です。", "char"),
        ("วันนี้อากาศดีมาก", "char"),
        ("ថ្ងៃនេះអាកាសធាតុល្អ", "char"),
        ("ມື້ນີ້ອາກາດດີຫຼາຍ", "char"),
        ("ဒီနေ့ရာသီဥတုကောင်းတယ်", "char"),
        ("오늘 날씨가 정말 아주 좋다", "13a"),
        ("Сегодня очень хорошая погода.", "13a"),
        ("The city of 北京 is the capital.", "13a"),
    ],
)
def test_a_text_scores_100_against_itself_by_a_tokeniser_that_the_signature_names(text, tokenizer):
    scored = bleu([text], [text])
    assert scored.figures["bleu"] == pytest.approx(100)
    assert f"|tok:{tokenizer}|" in scored.signatures["bleu"]


@pytest.mark.parametrize(
    ("hypothesis", "reference"), [("今天天气很差", "今天天气很好"), ("あいうえおき", "あいうえおか")]
)
def test_one_wrong_character_of_six_costs_one_ngram_of_each_order(hypothesis, reference):
    expected = 100 * (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25
    assert bleu([hypothesis], [reference]).figures["bleu"] == pytest.approx(expected)


@pytest.mark.parametrize("tokenizer", ["13a", "intl", "zh", "char", "none"])
def test_a_chosen_tokeniser_wins_over_the_suitable_one(tokenizer):
    scored = bleu(["今天天气很好。"], ["今天天气很好。"], tokenizer)
    assert scored.figures["bleu"] == pytest.approx(100 if tokenizer in ("zh", "char") else 0)
    assert f"|tok:{tokenizer}|" in scored.signatures["bleu"]


@pytest.mark.parametrize(
    ("metrics", "tokenizer", "message"),
    [("chrf", "zh", "needs 'bleu' among the metrics"), ("bleu", "ja-mecab", "13a, intl"), ("bleu", "", "13a, intl")],
)
def test_a_tokeniser_that_cannot_serve_is_refused_at_once(metrics, tokenizer, message):
    with pytest.raises(ValueError, match=message):
        decodax.Evaluator(tiny.tokenizer(), ["w5"], ["w6"], metrics=metrics, bleu_tokenizer=tokenizer)


def test_error_rates_count_edits_against_each_examples_closest_reference():
    references = [["a b c d"], ["x y z", "ab cd"]]
    texts = ["a c d e", "ab cd"]
    assert build_metric("wer", references, [])(texts).figures == pytest.approx({"wer": 100 * 2 / 6})
    assert build_metric("cer", references, [])(texts).figures == pytest.approx({"cer": 100 * 3 / 12})
