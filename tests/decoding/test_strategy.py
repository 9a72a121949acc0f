"""Strategies written as a user would, from public names only."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scripted
import tiny
from scripted import EOS

import decodax


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rotating(decodax.Search):
    """Takes the best token, then the second best, and so on in a cycle."""

    period: int


@decodax.build_strategy.register(Rotating)
class Rotate(decodax.Strategy):
    per_input = ("period",)

    def init(self, context):
        return jnp.zeros_like(context.step)

    def choose(self, step, state):
        ranked = jnp.argsort(-step.log_probs, axis=2)
        rank = (state % step.numbers["period"])[:, None, None]
        return step.take(jnp.take_along_axis(ranked, rank, axis=2)[:, :, 0], state=state + 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plain(decodax.Search):
    num_return_sequences: int = 1


@decodax.build_strategy.register(Plain)
class PlainBeams(decodax.Strategy):
    reorders = True
    num_rows = 32
    processes_logits = False

    def choose(self, step, state):
        totals = step.sums[:, :, None] + step.log_probs
        sums, best = jax.lax.top_k(totals.reshape(len(totals), -1), self.num_rows)
        return step.take(best % totals.shape[2], parents=best // totals.shape[2], sums=sums)


def rotated(table, period, banned=()):
    tokens = [0]
    for step, rows in enumerate(table):
        allowed = [token for token in np.argsort(-rows[tokens[-1]]).tolist() if token not in banned]
        tokens.append(allowed[step % period])
    return tokens[1:]


def test_a_strategy_keeps_its_state_has_numbers_for_each_input_and_gets_processors():
    table = scripted.random_table(0, 6, 7)
    configs = tuple(Rotating(period=period, max_new_tokens=6, suppress_tokens=[3]) for period in (2, 3))
    hyps = scripted.search(table, configs, [[0], [0]])
    assert [scripted.sequences(hyps, row)[0] for row in range(2)] == [rotated(table, n, [3]) for n in (2, 3)]
    np.testing.assert_allclose(hyps.scores, hyps.token_log_probs.sum(axis=2), rtol=1e-6)


def test_a_strategy_that_takes_a_banned_token_reaches_a_dead_end():
    config = Rotating(period=2, constraint=decodax.Choices([[4, 5, 6]]), eos_token_id=EOS, max_new_tokens=6)
    hyps = scripted.search(scripted.random_table(0, 6, 7), config)
    assert (scripted.sequences(hyps), hyps.finish_reason.tolist()) == ([[4]], [["dead_end"]])


@pytest.mark.parametrize("stop", [{"eos_token_id": EOS}, {"stop_sequences": [[EOS]]}])
def test_a_strategy_that_reorders_its_rows_is_brute_force_when_wide_enough(stop):
    table = scripted.random_table(0, 4, 3)
    hyps = scripted.search(table, Plain(num_return_sequences=31, max_new_tokens=4, **stop))
    scripted.assert_found(hyps, scripted.brute_force(table, (EOS,), 0.0))


def test_an_evaluator_runs_it_with_the_defaults_and_a_constraint_over_refilled_slots():
    model = tiny.model()
    prompts = [[5], [6, 7], [8]]
    choices = [[3, 4], [3, 9, 9], [10]]
    scored = decodax.Generator(model).score(prompts, [[[*choice, EOS] for choice in choices]] * 3)
    best = [max(results, key=lambda result: result.score).tokens for results in scored]
    options = {"defaults": {"eos_token_id": EOS, "max_new_tokens": 5, "num_beams": 4}, "metrics": "exact_match"}
    found = decodax.Evaluator(None, prompts, best, Plain(), constraint=decodax.Choices(choices), slots=2, **options)(
        model
    )
    assert (found["exact_match"], type(found.config)) == (100, Plain)


def test_a_config_without_a_strategy_says_how_to_add_one():
    with pytest.raises(TypeError, match=r"build_strategy\.register\(Search\)"):
        decodax.Generator(tiny.model()).generate([[5]], decodax.Search())
