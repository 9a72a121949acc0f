"""Marks for the tests of the GPU kernel, which run compiled on a Hopper GPU and interpreted on the CPU."""

import jax
import pytest

from decodax.layers.kernels import platform

recent_jax = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="this JAX cannot lower the kernel")


def either_way(test):
    """Also, the references that the test computes in float32 are exact on a GPU."""
    lack = platform.what_pallas_lacks()
    test = jax.default_matmul_precision("float32")(test)
    return pytest.mark.gpu(pytest.mark.skipif(lack is not None, reason=f"needs {lack}")(test))
