"""The windows of a recording, against a scripted model with windows of 30 seconds."""

import types

import numpy as np
import pytest
import speech
from hypothesis import given
from hypothesis import strategies as st
from speech import DE, EN, EOS, NO_SPEECH, NO_TIMESTAMPS, PREVIOUS, RATE, START, TRANSCRIBE, ZERO

import decodax
from decodax.configs.speech import Transcription
from decodax.decoding.vocabulary import vocabulary_of
from decodax.runtime.speech.prefixes import SpecialTokens
from decodax.runtime.speech.recording import Recording, Shared, Wanted

SPECIAL = SpecialTokens.of(vocabulary_of(speech.tokenizer()), 1531, None)
TALK = speech.babble(70)


def text_of(tokens):
    return "".join(f" w{token}" for token in tokens if token < EOS)


def said(*items, log_prob=-0.1, reason="eos"):
    """A search's result. Floats are timestamps in seconds, and integers are text."""
    tokens = [ZERO + round(50 * item) if isinstance(item, float) else item for item in items] + [EOS] * (
        reason == "eos"
    )
    return decodax.Result(
        text=text_of(tokens), tokens=tokens, score=0, token_log_probs=[log_prob] * len(tokens), finish_reason=reason
    )


def run(audio, script, *, likeliest=(), language="en", prompt=(), **settings):
    """The transcript, and the attempts, in which a window's length in seconds stands for its features."""
    likeliest = iter(likeliest)
    listener = types.SimpleNamespace(
        encode=lambda samples: len(samples) / RATE,
        first_probabilities=lambda encoded, start: np.arange(ZERO) == next(likeliest, EN),
    )
    shared = Shared(
        settings=Transcription(**settings), special=SPECIAL, window=30 * RATE, most_earlier=6, text_of=text_of
    )
    wanted = Wanted(audio=audio, name="it", language=language, task="transcribe", prompt=list(prompt))
    searches = Recording(wanted, shared, listener).searches()
    attempts = []
    try:
        attempts.append(next(searches))
        for results in script:
            attempts.append(searches.send(results if isinstance(results, list) else [results]))
    except StopIteration as end:
        return end.value, attempts
    return None, attempts


def spans(transcript):
    return [(segment.start, segment.end, segment.text) for segment in transcript.segments]


def test_a_window_starts_where_the_last_whole_segment_ended_and_is_told_the_text_before():
    script = [said(0.0, 1, 10.0, 10.0, 2, 3, 25.0, 25.0, 9), said(0.0, 4, 28.0), said(0.5, 5, 17.0)]
    transcript, attempts = run(TALK, script, prompt=[7])
    assert spans(transcript) == [(0, 10, "w1"), (10, 25, "w2 w3"), (25, 53, "w4"), (53.5, 70, "w5")]
    assert (transcript.text, transcript.tokens) == ("w1 w2 w3 w4 w5", [1, 2, 3, 4, 5])
    assert transcript.silences == [(53, 53.5)]
    assert attempts[0].prefix == [PREVIOUS, 7, START, EN, TRANSCRIBE]
    assert attempts[1].prefix == [PREVIOUS, 7, ZERO + 500, ZERO + 500, 2, 3, ZERO + 1250, START, EN, TRANSCRIBE]
    _, attempts = run(TALK, script, condition_on_prev_tokens=False)
    assert [attempt.prefix for attempt in attempts] == [[START, EN, TRANSCRIBE]] * 3


@pytest.mark.parametrize("first", [said(0.0, 1, 5.0), said(0.0, 1, 5.0, 15.0, 9, 20.0), said(0.0, 1, 5.0, 5.0, 9)])
def test_speech_that_the_model_passes_over_is_heard_again(first):
    transcript, _ = run(TALK[: 20 * RATE], [first, said(0.0, 2, 15.0)], timestamps=True)
    assert spans(transcript) == [(0, 5, "w1"), (5, 20, "w2")]


def test_text_that_is_timed_after_the_end_is_left_out():
    transcript, _ = run(TALK[: 5 * RATE], [said(0.0, 1, 6.0, 6.0, 9, 30.0)], timestamps=True)
    assert spans(transcript) == [(0, 5, "w1")]


@pytest.mark.parametrize("level", [0, 0.01])
def test_a_long_pause_is_never_shown_to_the_model(level):
    audio = np.concatenate([TALK[: 10 * RATE], speech.hiss(40, level), TALK[: 10 * RATE]])
    transcript, attempts = run(audio, [said(0.0, 1, 10.0), said(0.0, 2, 10.4)])
    assert [attempt.encoded for attempt in attempts] == pytest.approx([10, 10], abs=0.6)
    assert transcript.text == "w1 w2"
    # A window keeps half a second before the sound, which first shows in one of two overlapping blocks.
    assert transcript.silences[0] in [(10, 49.4), (10, 49.5)]


def test_silence_alone_takes_no_search_unless_the_check_is_off():
    transcript, attempts = run(speech.hiss(70), [], language=None)
    assert (transcript.text, transcript.language, transcript.silences, attempts) == ("", None, [(0, 70)], [])
    assert run(speech.hiss(5), [said(1)], no_speech_threshold=None)[0].text == "w1"


def test_doubtful_text_without_speech_is_dropped_and_the_windows_second_half_heard_again():
    script = [said(0.0, 9, 30.0, log_prob=-2), said(0.0, 1, 25.0)]
    transcript, attempts = run(TALK[: 40 * RATE], script, likeliest=[NO_SPEECH, DE], language=None)
    assert (spans(transcript), transcript.silences) == ([(15, 40, "w1")], [(0, 15)])
    assert (transcript.language, attempts[1].prefix) == ("de", [START, DE, TRANSCRIBE])


@pytest.mark.parametrize("failure", [said(*[1, 2] * 30), said(1, log_prob=-1.1), said()])
def test_text_that_fails_a_check_is_tried_again_and_the_best_sample_kept(failure):
    transcript, attempts = run(TALK[:RATE], [failure, [said(4, log_prob=-0.5), failure, said(3, log_prob=-0.2)]])
    assert [attempt.number for attempt in attempts] == [0, 1]
    assert attempts[1].prefix == [START, EN, TRANSCRIBE, NO_TIMESTAMPS]
    assert (transcript.text, transcript.windows[0].retry_temperature, len(transcript.windows[0].results)) == (
        "w3",
        0.2,
        1,
    )


def test_if_every_try_fails_the_likeliest_that_ends_is_kept_and_leads_no_other():
    endless = said(0.0, *[9] * 60, reason="length")
    failures = [endless, said(0.0, *range(15), 20.0, log_prob=-2), said(0.0, *range(16), 20.0, log_prob=-3)]
    script = [said(0.0, 1, 25.0), *failures, said(0.0, 3, 25.0)]
    transcript, attempts = run(TALK, script, retry_temperatures=(0.4, 0.8))
    assert transcript.tokens == [1, *range(15), 3]
    assert [PREVIOUS in attempt.prefix for attempt in attempts] == [False, True, True, False, False]


def test_a_speaker_who_repeats_is_believed_over_doubtful_samples():
    script = [said(*[1, 2] * 30), said(*range(15), log_prob=-2)]
    assert run(TALK[: 10 * RATE], script, retry_temperatures=(1.0,))[0].tokens == [1, 2] * 30


@pytest.mark.parametrize("retry", [said(1, 2), said(*[9] * 60)])
def test_a_few_words_or_more_repeats_after_an_endless_loop_are_no_speech(retry):
    script = [said(*[9] * 60, reason="length"), retry]
    assert run(TALK[: 10 * RATE], script, retry_temperatures=(1.0,))[0].silences == [(0, 10)]
    assert run(TALK[: 10 * RATE], script, retry_temperatures=(1.0,), no_speech_threshold=None)[0].text


def test_a_stop_ends_the_transcript_and_a_limit_is_reported():
    transcript, _ = run(TALK, [said(0.0, 1, 5.0, 5.0, 2, reason="stop")])
    assert (transcript.text, transcript.finish_reason, transcript.duration) == ("w1 w2", "stop", 30)
    assert run(TALK[:RATE], [said(1, reason="length")])[0].finish_reason == "length"
    assert run(TALK[:RATE], [said(reason="nan")])[0].error == "it made the model give NaN after 0.0 s"


def timed(times, ending):
    """Tokens that the timestamp rules allow, at these ticks."""
    pairs = zip(times[::2], times[1::2], strict=False)
    tokens = [item for start, end in pairs for item in (start / 50, 1, end / 50)]
    return said(*tokens, *[times[-1] / 50, 2][:ending])


@given(
    st.lists(st.tuples(st.booleans(), st.integers(1, 40 * RATE)), min_size=1, max_size=4),
    st.lists(st.tuples(st.sets(st.integers(0, 1500), min_size=2, max_size=6), st.integers(0, 2)), max_size=6),
    st.booleans(),
)
def test_whatever_the_model_says_each_moment_is_in_one_segment_or_silence(parts, answers, timestamps):
    audio = np.concatenate([TALK[:length] * sounds for sounds, length in parts])
    script = [timed(sorted(times), ending) for times, ending in answers] + [said(0.0, 1, 30.0)] * 20
    transcript, _ = run(audio, script, timestamps=timestamps)
    stretches = sorted([(segment.start, segment.end) for segment in transcript.segments] + transcript.silences)
    assert [start for start, _ in stretches] + [len(audio) / RATE] == [0] + [end for _, end in stretches]
    assert all(start < end for start, end in stretches)
