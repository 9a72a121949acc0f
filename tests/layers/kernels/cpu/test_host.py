import os
import pathlib
import subprocess
import sys

import pytest

from decodax.layers.kernels.cpu import host

HERE = pathlib.Path(__file__).parent
WITHOUT = {8: ("avx512", "avxvnni", "avx10", "evex", "amx"), 4: ("avx512", "avxvnni", "avx10", "evex", "amx", "avx2")}


@pytest.mark.parametrize("lanes", WITHOUT)
def test_the_kernels_equal_their_references_in_narrower_registers(lanes):
    if lanes >= host.LANES:
        pytest.skip("this processor has no wider registers")
    features = [f"+{name}" for name in sorted(host.FEATURES) if not name.startswith(WITHOUT[lanes])]
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ",".join(features)}
    tests = [str(HERE / f"test_{name}.py") for name in ("projection", "attention", "logits")]
    arguments = ["-q", "-x", "-p", "no:cacheprovider", *tests]
    code = (
        "import sys, pytest; from decodax.layers.kernels.cpu import host; "
        f"sys.exit(host.LANES != {lanes} or pytest.main({arguments}))"
    )
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
