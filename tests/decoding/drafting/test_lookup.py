import jax
import numpy as np
import pytest
import tiny
from own_layer import RunningMeanConfig

import decodax
from decodax.decoding import loop
from decodax.decoding.drafting.lookup import PromptLookup
from decodax.decoding.planning import make_plan

PROMPTS = [[5, 6, 7, 5, 6], [9], tiny.ids(14).tolist()]


def test_a_draft_follows_the_longest_earlier_match():
    tokens = np.array([[2, 8, 8, 1, 2, 3, 4, 1, 2, 0], [5, 6, 7, 5, 0, 0, 0, 0, 0, 0]])
    context = decodax.Context(tokens, np.array([9, 4]), np.zeros(2, int), None, None)
    assert PromptLookup(count=2, longest=3).propose(jax.device_put(context)).tolist() == [[3, 4], [6, 7]]


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (tiny.DECODER.override(max_positions=24), {"stop_sequences": [[3, 3]], "eos_token_id": 1}),
        (tiny.SEQ2SEQ, {"do_sample": True, "seed": 0, "top_k": 2, "num_return_sequences": 2, "presence_penalty": 0.1}),
    ],
)
def test_drafts_change_no_token_so_samples_keep_their_distribution(config, options):
    generator, options = decodax.Generator(tiny.model(config)), options | {"max_new_tokens": 32, "slots": 2}
    plain, drafted = (
        [one for ranked in generator.generate(PROMPTS, **options, prompt_lookup_num_tokens=count) for one in ranked]
        for count in (None, 3)
    )
    assert [(one.tokens, one.finish_reason) for one in drafted] == [(one.tokens, one.finish_reason) for one in plain]
    assert [one.score for one in drafted] == pytest.approx([one.score for one in plain], abs=1e-4)


def test_right_drafts_are_all_taken_in_one_pass():
    model, prefix, lengths = tiny.model(), np.full((1, 9), 7), np.array([9])
    plan, settings = make_plan([decodax.Greedy(max_new_tokens=8, logit_bias={7: 99}, prompt_lookup_num_tokens=3)])
    cache = model.prefill_states(prefix, lengths=lengths - 1, max_sequence_length=32)
    state = jax.jit(loop.init)(plan, cache, prefix, lengths, settings, settings.limit(lengths))
    state = jax.jit(loop.step)(plan, decodax.make_tokens_to_scores(model), state)
    assert (state.step.tolist(), state.cache.time_step.tolist()) == ([4], [12])


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"num_beams": 2}, "serves greedy"),
        ({"block.attention.mask": decodax.SlidingWindow(size=4)}, {}, "window of 4"),
        ({"block.attention": RunningMeanConfig()}, {}, "own state"),
    ],
)
def test_what_cannot_be_taken_back_is_refused(changes, options, message):
    generator = decodax.Generator(tiny.model(tiny.DECODER.override(changes)))
    with pytest.raises(ValueError, match=message):
        generator.generate([[5]], prompt_lookup_num_tokens=2, max_new_tokens=8, **options)
