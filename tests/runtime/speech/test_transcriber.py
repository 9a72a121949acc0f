import jiwer
import numpy as np
import pytest
import speech
import tiny
from speech import DE, EN, NO_TIMESTAMPS, PREVIOUS, START, TRANSCRIBE, TRANSLATE, UNCHECKED

import decodax

CLIPS = [speech.babble(seconds, seed) for seed, seconds in enumerate([1.5, 0.7, 5.0])]


def log_probs(samples, prefix, tokens):
    """What a full pass gives for the token after the prefix, and after each of the tokens."""
    ids = np.zeros((1, 24), np.int32)
    ids[0, : len(prefix) + len(tokens)] = prefix + tokens
    logits = np.array(tiny.full_pass(tiny.model(speech.CONFIG), decodax.log_mel(samples, 8, 200)[None], ids))[0]
    return (logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))[len(prefix) - 1 :]


def assert_continues(transcript, samples, prefix):
    [result] = transcript.windows[0].results
    expected = log_probs(samples, prefix, result.tokens)[np.arange(len(result.tokens)), result.tokens]
    np.testing.assert_allclose(result.token_log_probs, expected, atol=2e-5)


def test_each_input_has_its_own_language_task_and_prompt():
    options = {"language": ["German", None], "task": ["translate", None], "prompt": [None, "w3 w4"]}
    first, second = speech.generator().transcribe(CLIPS[:2], **options, **UNCHECKED)
    assert_continues(first, CLIPS[0], [START, DE, TRANSLATE, NO_TIMESTAMPS])
    detected = max((EN, DE), key=log_probs(CLIPS[1], [START], [])[0].__getitem__)
    assert_continues(second, CLIPS[1], [PREVIOUS, 3, 4, START, detected, TRANSCRIBE, NO_TIMESTAMPS])
    assert (first.language, second.language) == ("de", {EN: "en", DE: "de"}[detected])


@pytest.mark.parametrize(
    ("defaults", "prefix"),
    [
        ({"is_multilingual": False}, [START]),
        ({"forced_decoder_ids": [[1, DE], [2, TRANSLATE]]}, [START, DE, TRANSLATE]),
        ({"forced_decoder_ids": [[1, DE], [2, TRANSCRIBE]], "language": "english"}, [START, EN, TRANSCRIBE]),
    ],
)
def test_a_checkpoints_defaults_choose_the_prefix(defaults, prefix):
    [transcript] = speech.generator(**defaults).transcribe(CLIPS[0], **UNCHECKED)
    assert_continues(transcript, CLIPS[0], [*prefix, NO_TIMESTAMPS])


def test_together_each_recording_gets_the_windows_and_retries_that_it_gets_alone():
    generator = speech.generator()
    options = {"language": "en", "retry_temperatures": (0.4, 1.0), "logprob_threshold": None}
    options["compression_ratio_threshold"] = 1.0
    together = generator.transcribe(CLIPS, **options)
    alone = [generator.transcribe(clip, **options)[0] for clip in CLIPS]
    assert [one.segments for one in together] == [one.segments for one in alone]
    assert len(together[2].windows) > 2 and any(window.retry_temperature for window in together[2].windows)
    assert [one.duration for one in together] == [1.5, 0.7, 5]
    assert generator.transcribe(CLIPS[2], seed=1, **options)[0].segments != alone[2].segments


def test_other_search_options_hold_for_each_window():
    generator = speech.generator()
    [ranked] = generator.transcribe(CLIPS[0], num_return_sequences=5, **UNCHECKED)
    scores = [result.score for result in ranked.windows[0].results]
    assert len(set(scores)) == 5 and scores == sorted(scores, reverse=True)
    [chosen] = generator.transcribe(CLIPS[2], num_beams=1, constraint=decodax.Choices([[3, 4]]), **UNCHECKED)
    assert len(chosen.segments) == 3 and chosen.text == "w3 w4 w3 w4 w3 w4"


def test_a_bad_file_raises_or_leaves_the_others_to_finish(tmp_path):
    good = speech.write(tmp_path / "good.wav", CLIPS[0][None], "pcm_f32le")
    (tmp_path / "bad.wav").touch()
    generator = speech.generator()
    with pytest.raises(ValueError, match=r"bad\.wav is empty"):
        generator.transcribe([good, tmp_path / "bad.wav"])
    bad, found = generator.transcribe([tmp_path / "bad.wav", good], strict=False, **UNCHECKED)
    assert bad.error == f"{tmp_path}/bad.wav is empty"
    assert [found] == generator.transcribe(CLIPS[0], **UNCHECKED)
    assert generator.transcribe([]) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "klingon"}, "no language 'klingon'"),
        ({"language": ["en"] * 2}, "one for each of the 1 inputs"),
        ({"task": "summarise"}, "'transcribe' or 'translate'"),
        ({"prompt": "w1 " * 30}, "prompt of input 0 has 30 tokens, and the limit is 23"),
        ({"prompt": "<|de|>"}, r"holds <\|de\|>"),
        ({"return_timestamps": True}, "use timestamps"),
        ({"timestamps": "word"}, "timestamps must be"),
        ({"truncate": True}, "truncate has no effect"),
        ({"temperature": 0.5}, "needs sampling"),
        ({"seed": 1, "retry_temperatures": ()}, "needs sampling"),
        ({"timestamps": True, "constraint": decodax.Choices([[3]])}, "allows no timestamps"),
    ],
)
def test_an_option_that_cannot_hold_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        speech.generator().transcribe(CLIPS[0], **options)


def test_text_and_speech_models_name_each_others_call():
    with pytest.raises(ValueError, match="does not read audio"):
        decodax.Generator(tiny.model()).transcribe(CLIPS[0])
    with pytest.raises(ValueError, match="use transcribe"):
        speech.generator().generate("talk.mp3")
    with pytest.raises(ValueError, match="only English"):
        speech.generator(is_multilingual=False).transcribe(CLIPS[0], task="translate")


def test_generate_searches_over_log_mel_frames_of_any_length():
    frames = [tiny.normal(length, 8) for length in (200, 37)]
    biases = [None, np.zeros((1, 1, 19), np.float32)]
    found = speech.generator(logit_bias=None).generate(
        frames, cross_attention_logit_biases=biases, output_attentions=True
    )
    for own, [result] in zip(frames, found, strict=True):
        logits = tiny.full_pass(tiny.model(speech.CONFIG), own[None], np.array([[START, *result.tokens[:-1]]]))[0]
        assert (
            result.tokens
            == np.delete(np.arange(131), speech.DEFAULTS["suppress_tokens"])[
                np.delete(logits, speech.DEFAULTS["suppress_tokens"], axis=1).argmax(axis=1)
            ].tolist()
        )
        assert result.cross_attentions.shape[-1] == (len(own) + 1) // 2


def test_an_evaluator_scores_the_transcripts():
    generator = speech.generator()
    references = ["w1 w2", "w3", "w4 w5 w6"]
    options = {"language": "en", **UNCHECKED}
    evaluate = decodax.Evaluator(
        generator.tokenizer, CLIPS, references, metrics=["wer", "cer"], defaults=generator.defaults, **options
    )
    found = evaluate(generator.model)
    texts = [transcript.text for transcript in generator.transcribe(CLIPS, **options)]
    assert any(texts) and found.hypotheses == texts
    assert (found["wer"], found["cer"]) == (100 * jiwer.wer(references, texts), 100 * jiwer.cer(references, texts))


def test_the_bar_counts_seconds_of_audio(capsys):
    speech.generator().transcribe([speech.hiss(3), speech.hiss(4)], progress=True)
    assert "/7 s of audio" in capsys.readouterr().err
