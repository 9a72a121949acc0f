import jax
import jax.numpy as jnp
import numpy as np
import tiny

import decodax
from decodax.layers.kernels.choice import kernel_or_reference


def chosen(x):
    """The two sides differ, so the result tells which one ran."""
    return kernel_or_reference(jnp.cos, jnp.sin, x)


X = np.float32([0.5, 2.0])


def test_the_kernel_serves_a_plain_call_on_the_cpu():
    np.testing.assert_allclose([chosen(X), jax.jit(chosen)(X)], [np.cos(X)] * 2, rtol=1e-6)


def test_the_switch_holds_for_a_function_that_was_traced_before_it():
    jitted = jax.jit(chosen)
    jitted(X)
    with decodax.plain_jax():
        np.testing.assert_allclose(jitted(X), np.sin(X), rtol=1e-6)
    np.testing.assert_allclose(jitted(X), np.cos(X), rtol=1e-6)


def test_gradients_vmap_and_export_take_the_reference_unasked():
    value, gradient = jax.value_and_grad(lambda x: chosen(x).sum())(X)
    np.testing.assert_allclose([value, *gradient], [np.sin(X).sum(), *np.cos(X)], rtol=1e-6)
    np.testing.assert_allclose(jax.vmap(chosen)(X), np.sin(X), rtol=1e-6)
    np.testing.assert_allclose(jax.export.export(jax.jit(chosen))(X).call(X), np.sin(X), rtol=1e-6)


def test_another_platform_takes_the_reference():
    text = jax.jit(chosen).trace(X).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.sine" in text and "cosine" not in text


def test_an_exported_model_gives_the_kernels_logits():
    model = tiny.model()
    ids = tiny.ids(2, 5)
    with decodax.plain_jax():
        exported = jax.export.export(jax.jit(lambda ids: model(ids)))(ids)
    np.testing.assert_allclose(exported.call(ids), tiny.full_pass(model, ids), atol=2e-5)
