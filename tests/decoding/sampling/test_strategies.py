import itertools

import drawing
import jax
import jax.numpy as jnp
import numpy as np
import own_layer
import pytest
import scipy.stats
import scripted
import tiny
from scripted import EOS, A, B

import decodax
from decodax.decoding.cache import fork

TABLE = scripted.random_table(0, 6, 5) / 3
CONFIG = decodax.Sampling(num_return_sequences=2, max_new_tokens=6)


def test_samples_follow_the_filtered_distribution_and_siblings_are_independent():
    filters = {"temperature": 1.3, "top_k": 4, "top_p": 0.85}
    tokens = scripted.search(TABLE, CONFIG.override(filters, max_new_tokens=2), [[0]] * 4000).tokens
    first = drawing.filtered(TABLE[0, 0], **filters)
    expected = np.array([first[token] * drawing.filtered(TABLE[1, token], **filters) for token in range(5)]).ravel()
    found = np.bincount((tokens[:, :, 0] * 5 + tokens[:, :, 1]).ravel(), minlength=25)
    assert not found[expected == 0].any()
    assert scipy.stats.chisquare(found[expected > 0], 8000 * expected[expected > 0]).pvalue > 1e-3
    for pair in (tokens[:, :, 0].T, tokens[:, :, 1].T, tokens[:, 0, 0].reshape(-1, 2).T):
        assert scipy.stats.chi2_contingency(scipy.stats.contingency.crosstab(*pair).count).pvalue > 1e-3


def test_an_inputs_own_key_decides_its_sample_wherever_it_stands():
    keys = jax.random.split(jax.random.key(1), 8)
    alone = scripted.search(TABLE, CONFIG, key=keys[5:6]).tokens[0]
    pair = scripted.search(TABLE, CONFIG, [[0], [0]], key=keys[5:7]).tokens
    eight = scripted.search(TABLE, CONFIG, [[0]] * 8, key=keys).tokens
    assert alone.tolist() == pair[0].tolist() == eight[5].tolist() != pair[1].tolist()
    assert (
        scripted.search(TABLE, CONFIG.override(num_return_sequences=1), key=keys[5:6]).tokens[0, 0].tolist()
        == alone[0].tolist()
    )


def test_every_kind_of_key_serves_and_other_things_do_not():
    def tokens(key):
        return scripted.search(TABLE, CONFIG, [[0], [0]], key=key, loop="python").tokens.tolist()

    assert tokens(jax.random.PRNGKey(3)) == tokens(jax.random.key(3)) != tokens(jax.random.key(3, impl="rbg"))
    assert tokens([jax.random.key(3), jax.random.key(3)])[0] == tokens(jax.random.key(3))[0]
    for wrong in (3, [1, 2], jax.random.split(jax.random.key(0), 3)):
        with pytest.raises(ValueError, match="one JAX key, or one for each of the 2"):
            tokens(wrong)


def test_rows_with_different_settings_equal_their_solo_runs():
    changes = [{"temperature": 0}, {"top_k": 2, "logit_bias": {3: 9}}, {"top_p": 0.5, "max_new_tokens": 3}]
    configs, keys = tuple(map(CONFIG.override, changes)), jax.random.split(jax.random.key(0), 3)
    together = scripted.search(TABLE, configs, [[0]] * 3, key=keys)
    for row, config in enumerate(configs):
        assert scripted.sequences(together, row) == scripted.sequences(scripted.search(TABLE, config, key=keys[row]))
    assert (
        scripted.sequences(together) == scripted.sequences(scripted.search(TABLE, decodax.Greedy(max_new_tokens=6))) * 2
    )


def test_each_sample_ends_on_its_own_even_at_its_first_token():
    table = scripted.table_of(3, 5, lambda step, last: {EOS: 0.3, A: 0.4, B: 0.15, 4: 0.15})
    table[:, B], table[:, 4] = np.nan, -np.inf
    hyps = scripted.search(table, decodax.Sampling(num_return_sequences=200, max_new_tokens=3, eos_token_id=EOS))
    expected = {
        (A,) * size + (last,): why for size in (0, 1) for last, why in [(EOS, "eos"), (B, "nan"), (4, "dead_end")]
    }
    expected |= {(A, A, last): "eos" if last == EOS else "length" for last in (EOS, A, B, 4)}
    assert set(zip(map(tuple, scripted.sequences(hyps)), hyps.finish_reason[0], strict=True)) == set(expected.items())
    np.testing.assert_allclose(hyps.scores, hyps.token_log_probs.sum(axis=2), rtol=1e-6)


@pytest.mark.parametrize(
    "changes",
    [{}, {"block.attention.mask": decodax.SlidingWindow(size=4)}, {"block.attention": own_layer.RunningMeanConfig()}],
)
def test_log_probs_are_the_models_own_and_add_up(changes):
    model, prefixes = tiny.model(tiny.DECODER.override(changes)), [[5], [6, 7, 8, 9, 10, 11], [12, 13]]
    config = decodax.Sampling(num_return_sequences=4, max_new_tokens=70, eos_token_id=1, temperature=2, top_p=0.9)
    hyps = tiny.search(model, prefixes, config, max_sequence_length=80)
    assert len(set(hyps.lengths.ravel())) > 3
    tiny.assert_rescored(hyps, prefixes, lambda ids: tiny.full_pass(model, ids))
    np.testing.assert_allclose(hyps.scores, hyps.token_log_probs.sum(axis=2), rtol=1e-5)


def test_samples_share_the_prompt_and_keep_only_their_own_keys():
    states = fork(tiny.model().init_states(2, 32), 2, 8, 4, apart=True)
    cache = states.layers[0]["attention"]
    assert (cache.prompt.keys.shape, cache.generated.keys.shape) == ((2, 2, 32, 4), (16, 2, 4, 4))


def test_a_users_processor_keeps_a_state_for_each_sample():
    def ban_seen(scores, seen, context):
        seen = seen | (context.last_tokens(1) == jnp.arange(5)[None])
        return jnp.where(seen, -jnp.inf, scores), seen

    processor = decodax.Processor(init=lambda context: jnp.zeros((len(context.step), 5), bool), update=ban_seen)
    hyps = scripted.search(TABLE, CONFIG.override(num_return_sequences=50, processors=[processor]))
    found = set(map(tuple, scripted.sequences(hyps)))
    assert len(found) > 5 and found <= set(itertools.permutations([1, 2, 3, 4]))


def test_a_sampling_step_sorts_nothing():
    config = CONFIG.override(top_k=50, top_p=0.9, min_p=0.01)

    def run(logits, key):
        return decodax.sample(lambda ids, cache: (logits + ids, cache), (), [[0]], config=config, key=key)

    assert " sort(" not in jax.jit(run).lower(tiny.normal(2, 5000), jax.random.key(0)).compile().as_text()
