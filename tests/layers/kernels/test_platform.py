import pathlib

import jax
import numpy as np
import pytest
import tiny

import decodax
from decodax.layers.kernels import platform


@pytest.mark.parametrize(
    ("backend", "expected"),
    [("cpu", (2, 64, 512, True)), ("gpu", (1, 512, 4096, False))],
)
def test_the_default_back_end_decides_the_runtimes_sizes(backend, expected, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    found = platform.current()
    assert (found.lanes, found.step_rows, found.prefill_tokens, found.narrows_weights) == expected


def test_no_other_layer_asks_for_the_platform():
    files = pathlib.Path(platform.__file__).parents[1].rglob("*.py")
    assert [path.name for path in files if "default_backend" in path.read_text(encoding="utf-8")] == ["platform.py"]


@pytest.fixture
def accelerator_choices(monkeypatch):
    """Traced programs have the choices built in, so they are forgotten before and after."""
    jax.clear_caches()
    monkeypatch.setattr(platform, "current", platform.accelerator)
    yield
    jax.clear_caches()


def test_an_accelerators_choices_give_the_same_log_probs(accelerator_choices):
    model = tiny.model(tiny.DECODER.override(num_layers=1))
    prefixes = [[5, 6], [7, 8, 9]]
    hyps = tiny.search(model, prefixes, decodax.BeamSearch(num_beams=32, max_new_tokens=10))
    tiny.assert_rescored(hyps, prefixes, lambda ids: tiny.full_pass(model, ids))

    weight = tiny.model(dtype="bfloat16").head
    x = jax.numpy.asarray(tiny.normal(1, 16), "bfloat16")
    expected = np.asarray(x, np.float32) @ np.asarray(weight.dense(), np.float32).T
    np.testing.assert_allclose(weight.project(x), expected, atol=1e-5)
