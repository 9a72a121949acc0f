import pathlib

import jax
import pytest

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
