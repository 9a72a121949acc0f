import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scripted
import tiny

import decodax
from decodax.decoding.closures import run_compiled


@pytest.mark.parametrize(
    "config", [decodax.BeamSearch(num_beams=2, max_new_tokens=4), decodax.Sampling(temperature=0, max_new_tokens=4)]
)
def test_a_second_search_on_a_function_compiles_nothing_and_sees_its_new_weights(config, caplog):
    weights = {"table": jnp.asarray(tiny.normal(6, 6))}

    def step(token_ids, cache):
        return jax.nn.relu(weights["table"][token_ids[:, 0]]), cache

    run = scripted.strategy(config)
    first = scripted.sequences(run(step, None, [[0]]))
    counting = jax.device_put(9 * np.roll(np.eye(6, dtype=np.float32), 1, axis=1))
    with jax.log_compiles():
        caplog.clear()
        again = jax.device_get(run(step, None, [[0]]))
        weights["table"] = counting
        changed = jax.device_get(run(step, None, [[0]]))
    assert not [record for record in caplog.records if record.getMessage().startswith("Compiling")]
    assert scripted.sequences(again) == first != scripted.sequences(changed) == [[1, 2, 3, 4]]


@pytest.mark.parametrize(
    "scaling",
    [
        lambda factor: lambda x: x * factor,
        lambda factor: jax.jit(lambda x: x * np.full(2, factor, np.float32)),
        lambda factor: lambda x: jax.lax.cond(x[0] > 0, lambda: x * factor, lambda: x),
        lambda factor: lambda x: jax.pure_callback(lambda x: np.asarray(x) * np.float32(factor), x, x),
    ],
)
def test_no_number_inside_a_function_goes_stale(scaling):
    found = [run_compiled(scaling(factor), jnp.ones(2)).tolist() for factor in (2.0, 3.0)]
    assert found == [[2, 2], [3, 3]]
