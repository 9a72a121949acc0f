import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scripted
import tiny

import decodax


def test_a_users_state_and_the_history_follow_their_beams():
    table, seen = np.asarray(jax.nn.log_softmax(tiny.normal(13, 5))), []

    def tokens_to_scores(token_ids, cache):
        total = cache["sum"] + token_ids[:, 0]
        return jnp.asarray(table)[total % 13], {"sum": total, "calls": cache["calls"] + 1}, total

    def spy(scores, calls_sum, context):
        calls_sum = calls_sum + context.tokens[np.arange(3), context.length - 1]
        seen.extend(zip(context.tokens.sum(1).tolist(), context.extras.tolist(), calls_sum.tolist(), strict=True))
        return scores, calls_sum

    processor = decodax.Processor(init=lambda context: jnp.zeros(len(context.tokens), jnp.int32), update=spy)
    config = decodax.BeamSearch(num_beams=3, num_return_sequences=3, max_new_tokens=8, processors=[processor])
    cache = {"sum": jnp.zeros(1, jnp.int32), "calls": 0}
    hyps = decodax.beam_search(tokens_to_scores, cache, [[2]], config=config, loop="python")
    expected = scripted.beam_by_lists(lambda tokens: table[(2 + sum(tokens)) % 13].tolist(), 3, 8, (), 1.0, False)
    np.testing.assert_allclose(hyps.scores[0], [score for score, _ in expected], rtol=1e-5)
    assert len(seen) == 24
    assert all(history == cached == own for history, cached, own in seen)


def test_a_leaf_that_does_not_lead_with_the_batch_is_named():
    with pytest.raises(ValueError, match=r"\['layers'\]\[0\] has shape \[3, 2\]"):
        decodax.beam_search(lambda *_: None, {"layers": [jnp.zeros((3, 2))]}, [[0], [0]], config=decodax.BeamSearch())
