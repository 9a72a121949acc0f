"""An accelerator's code paths give the CPU's tokens. On a GPU they run as they are, and otherwise on the CPU."""

import contextlib
import re

import drawing
import jax
import numpy as np
import pytest
import speech
import tiny
from hopper import either_way

import decodax
from decodax.layers.kernels import platform
from decodax.runtime.engine import programs

INPUTS = [tiny.ids(2 + index % 9, seed=index).tolist() for index in range(21)]
WIDE_HEADS = {"dim": 32, "num_heads": 2, "block.attention.head_dim": 64, "block.attention.num_kv_heads": 1}
DECODER = tiny.DECODER.override(WIDE_HEADS)
SEQ2SEQ = tiny.SEQ2SEQ.override(
    {f"{stack}.{path}": value for stack in ("encoder", "decoder") for path, value in WIDE_HEADS.items()}
    | {"decoder.block.cross_attention.head_dim": 64}
)
SAMPLING = {"do_sample": True, "seed": 3, "num_return_sequences": 3, "max_new_tokens": 11}
CASES = {
    "beams that grow, in slots that are refilled": (SEQ2SEQ, {"num_beams": 4, "max_new_tokens": 40, "slots": 8}),
    "wide beams": (DECODER, {"num_beams": 32, "max_new_tokens": 9, "num_return_sequences": 2}),
    "filters and penalties": (DECODER, SAMPLING | {"top_k": 25, "top_p": 0.1, "repetition_penalty": 1.3}),
    "phrases": (DECODER, {"num_beams": 3, "max_new_tokens": 9, "constraint": decodax.Phrases(["w5 w6"])}),
    "prompt lookup": (DECODER, {"max_new_tokens": 30, "prompt_lookup_num_tokens": 3}),
}


@contextlib.contextmanager
def choices_of(chosen):
    """Traced programs have the choices built in, so they are forgotten before and after."""
    with pytest.MonkeyPatch.context() as patch:
        jax.clear_caches()
        patch.setattr(platform, "current", chosen)
        yield
        jax.clear_caches()


def on_accelerator():
    return choices_of(platform.accelerator if jax.default_backend() == "cpu" else platform.current)


@contextlib.contextmanager
def on_cpu():
    with choices_of(platform.cpu), jax.default_device(jax.devices("cpu")[0]), decodax.plain_jax():
        yield


def generator(config):
    weights = jax.device_put(jax.device_get(tiny.model(config)))
    return decodax.Generator(weights, tiny.tokenizer(), defaults={"eos_token_id": 1})


def assert_same_results(found, expected):
    assert [[one.tokens for one in each] for each in found] == [[one.tokens for one in each] for each in expected]
    # TF32 would be off by about 1e-3.
    np.testing.assert_allclose(
        *(np.concatenate([one.token_log_probs for each in results for one in each]) for results in (found, expected)),
        atol=2e-5,
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("config", "options"), CASES.values(), ids=CASES)
def test_generating_gives_the_cpus_tokens(config, options):
    with on_cpu():
        expected = generator(config).generate(INPUTS, **options)
    with on_accelerator():
        assert_same_results(generator(config).generate(INPUTS, **options), expected)


@pytest.mark.gpu
def test_transcribing_gives_the_cpus_results():
    def run():
        made = speech.generator()
        made.model = jax.device_put(jax.device_get(made.model))
        transcripts = made.transcribe([speech.babble(3), speech.babble(1)], **speech.UNCHECKED)
        return [window.results for transcript in transcripts for window in transcript.windows]

    with on_cpu():
        expected = run()
    with on_accelerator():
        assert_same_results(run(), expected)


@pytest.mark.gpu
def test_scoring_and_streaming_give_the_cpus_results():
    def run():
        made = generator(DECODER)
        return made.score(INPUTS[:3], INPUTS[3:6]), list(made.stream(INPUTS[0], **tiny.forcing([5, 6, 7])))

    with on_cpu():
        expected, expected_pieces = run()
    with on_accelerator():
        found, pieces = run()
    assert_same_results(found, expected)
    assert pieces == expected_pieces == [" w5", " w6", " w7"]


def test_a_search_whose_limit_falls_between_two_checks_stops_at_it():
    model = tiny.model(DECODER)
    prefixes = [[5, 6], [7, 8, 9]]
    with on_accelerator():
        found = tiny.search(model, prefixes, decodax.BeamSearch(num_beams=3, max_new_tokens=5), max_sequence_length=7)
    assert found.lengths.tolist() == [[5], [5]]
    tiny.assert_rescored(found, prefixes, lambda ids: tiny.full_pass(model, ids))


@pytest.mark.gpu
def test_fixed_count_filters_keep_the_right_tokens_among_ties():
    logits = np.repeat(np.log([1.0, 3.0, 1.0]), [100, 3, 197])
    with on_accelerator():
        found = drawing.counts(logits, top_p=0.04)
    # The mass is 306, of which 4% is 12.24: three tokens of 3, and the last four of 1.
    assert np.flatnonzero(found).tolist() == [100, 101, 102, 296, 297, 298, 299]


def traced_steps(config, **options):
    """The traces of the programs that a call steps with."""
    traces = []
    compiled = programs.advance.compiled

    def spy(*arguments, **static):
        traces.append(jax.make_jaxpr(lambda *given: programs.advance(*given, **static))(*arguments))
        return compiled(*arguments, **static)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs.advance, "compiled", spy)
        generator(config).generate(INPUTS[:2], **options)
    return traces


@pytest.mark.parametrize("case", ["filters and penalties", "phrases"])
def test_nothing_inside_a_step_waits_for_the_host_or_rounds_float32(case):
    config, options = CASES[case]
    with choices_of(platform.accelerator):
        text = str(traced_steps(config, **options | {"max_new_tokens": 4})[0])
    # A loop of known count is a `scan`.
    assert re.findall(r" (while|cond)\[", text) == ["while"]
    assert text.count("dot_general[") == text.count("precision=(Precision.HIGHEST, Precision.HIGHEST)") > 0


def test_the_users_precision_wins_and_training_keeps_the_default():
    model = tiny.model()
    ids = tiny.ids(1, 3)

    def precisions(function):
        return set(re.findall(r"Precision\.(\w+)", str(jax.make_jaxpr(function)())))

    def decode():
        return model.extend_step(model.prefill_states(ids, max_sequence_length=8), ids)

    def own_search():
        step = lambda tokens, cache: (jax.nn.one_hot(tokens[:, 0], 32) @ np.eye(32, dtype=np.float32), cache)  # noqa: E731
        return decodax.greedy_search(step, None, ids, config=decodax.Greedy(max_new_tokens=2))

    assert [precisions(decode), precisions(own_search), precisions(lambda: model(ids))] == [{"HIGHEST"}] * 2 + [set()]
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions(decode) == precisions(own_search) == {"HIGH"}


@either_way
def test_the_pallas_back_end_steps_in_the_kernel_and_gives_the_same_beams():
    options = {"num_beams": 4, "max_new_tokens": 3}
    config = DECODER.override(num_layers=1)
    with on_cpu():
        expected = generator(config).generate(INPUTS[:2], **options)
    config = config.override({"block.attention.backend": "pallas"})
    assert "wgmma" in str(traced_steps(config, **options)[0])
    assert_same_results(generator(config).generate(INPUTS[:2], **options), expected)
