import drawing
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import tiny

import decodax

CLARIFY = 15
CONFIG = decodax.EntropySampling(
    low_entropy=1.5, high_entropy=2.5, low_varentropy=1, high_varentropy=2, clarify_token_id=CLARIFY, max_new_tokens=1
)
# Entropy and varentropy: 0.88 and 0.31; 3.79 and 0.36; 1.14 and 4.4; 3.08 and 2.3; 1.90 and 0.28.
PROBABILITIES = {
    "greedy": [0.7, 0.3],
    "clarify": [0.1] * 6 + [0.04] * 10,
    "explore": [0.85] + [0.01] * 15,
    "resample": [0.4] + [0.08] * 3 + [0.03] * 12,
    "adapt": [0.4, 0.25, 0.2, 0.15],
}
LOGITS = {name: np.pad(np.log(p), (0, 16 - len(p)), constant_values=-np.inf) for name, p in PROBABILITIES.items()}
# Each head sees two of four keys, equally: its normalised entropy is 1, strength 3 and disagreement 1/2.
ATTENTION = np.array([[[3, 3, -np.inf, -np.inf], [-np.inf, -np.inf, -3, -3]]])


def sample(names, config=CONFIG):
    def tokens_to_scores(token_ids, logits):
        return logits, logits, {"attention_logits": jnp.broadcast_to(ATTENTION, (len(logits), *ATTENTION.shape))}

    logits, prefix = np.array([LOGITS[name] for name in names], np.float32), np.zeros((len(names), 1), int)
    return jax.jit(lambda key: decodax.sample(tokens_to_scores, logits, prefix, config=config, key=key))(
        jax.random.key(0)
    )


def test_each_row_takes_its_own_branch_and_never_clarifies_twice_running():
    hyps = sample(LOGITS, CONFIG.override(max_new_tokens=2))
    assert hyps.branches[:, 0].tolist() == [[name, "adapt" if name == "clarify" else name] for name in LOGITS]
    assert (hyps.tokens[0, 0].tolist(), hyps.tokens[1, 0, 0]) == ([0, 0], CLARIFY)
    assert hyps.token_log_probs[1, 0, 0] == pytest.approx(np.log(0.04))


@pytest.mark.parametrize("changes", [{"clarify_token_id": None}, {"suppress_tokens": [CLARIFY]}])
def test_a_missing_or_banned_clarifying_token_is_not_inserted(changes):
    assert sample(["clarify"], CONFIG.override(changes)).branches[0, 0, 0] == "adapt"


def doubt(name):
    surprisal = -np.log2(probs := np.array(PROBABILITIES[name]))
    entropy, varentropy = probs @ surprisal, probs @ surprisal**2 - (probs @ surprisal) ** 2
    return (np.tanh(2 * entropy - 4) + np.tanh(2 * varentropy - 3)) / 4


@pytest.mark.parametrize(
    ("name", "base", "filters"),
    [
        ("greedy", {}, {"top_k": 1}),
        ("explore", {"top_p": 0.7}, {"temperature": 1.75, "top_p": 0.7 ** (1 / 1.5)}),
        ("explore", {"min_p": 0.1}, {"temperature": 1.75, "min_p": 0.1 / 1.5}),
        ("resample", {"top_p": 0.9}, {"temperature": 3, "top_p": 0.45}),
        ("adapt", {"top_k": 4}, {"temperature": 1 + doubt("adapt"), "top_k": 3}),
    ],
)
def test_each_branch_samples_under_its_documented_settings(name, base, filters):
    hyps = sample([name], CONFIG.override(base, entropy_gain=1, num_return_sequences=drawing.COUNT))
    found, expected = np.bincount(hyps.tokens.ravel(), minlength=16), drawing.filtered(LOGITS[name], **filters)
    assert (hyps.branches == name).all()
    assert np.flatnonzero(found).tolist() == np.flatnonzero(expected).tolist()
    if (kept := expected > 0).sum() > 1:
        assert scipy.stats.chisquare(found[kept], expected[kept] * drawing.COUNT).pvalue > 1e-3


def test_calibration_puts_the_thresholds_at_the_quantiles_of_plain_sampling():
    generator, prompts = decodax.Generator(tiny.model()), tiny.ids(4, 3)
    config = decodax.calibrate_entropy(generator, prompts, CONFIG.override(max_new_tokens=8), quantiles=(0.25, 0.5))
    plain = generator.generate(prompts, do_sample=True, max_new_tokens=8, seed=0, output_metrics=True)
    entropy, varentropy = np.concatenate([[r.metrics.entropy, r.metrics.varentropy] for (r,) in plain], axis=1)
    assert [(entropy < config.low_entropy).sum(), (varentropy > config.high_varentropy).sum()] == [8, 16]
    for (result,) in generator.generate(prompts, config, seed=0, output_metrics=True):
        sure = (result.metrics.entropy < config.low_entropy) & (result.metrics.varentropy > config.high_varentropy)
        assert [branch == "explore" for branch in result.branches] == sure.tolist()
