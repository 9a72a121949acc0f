import importlib.util
import itertools
import os
import pathlib

import flax.struct
import hypothesis
import jax
import jaxtyping
import pytest
from jaxtyping import _import_hook

# Tiny models spend their time compiling, not running.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
)
jax.config.update("jax_numpy_rank_promotion", "raise")

# Where there are arrays, every call checks its annotated types and shapes.
# JAX rebuilds pytree nodes around placeholders, so their constructors cannot.
flax.struct.PyTreeNode.__no_type_check__ = True
_WITH_ARRAYS = ["decoding", "runtime.engine", "runtime.models", "runtime.tools", "runtime.results"]
# Numba compiles the CPU kernels, and could not compile a checker around them.
_LAYERS = pathlib.Path(__file__).parents[1] / "layers"
_WITH_ARRAYS += [f"layers.{path.stem}" for path in _LAYERS.glob("[a-z]*") if path.stem != "kernels"]
_WITH_ARRAYS += ["layers.kernels.gpu", "layers.kernels.products"]
# jaxtyping 0.3.11's hook was written for the signatures that these two had before Python 3.15.
_to_code = _import_hook._JaxtypingLoader.source_to_code
_import_hook._JaxtypingLoader.source_to_code = lambda loader, data, path, _name: _to_code(loader, data, path)
_import_hook.cache_from_source = lambda path, _debug, **options: importlib.util.cache_from_source(path, **options)
jaxtyping.install_import_hook([f"decodax.{name}" for name in _WITH_ARRAYS], "shapes.check")

hypothesis.settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")

_tests_run = itertools.count(1)


@pytest.fixture(autouse=True)
def forget_programs_now_and_then():
    """Each compiled program holds memory mappings, of which Linux allows a process 65,530."""
    yield
    if next(_tests_run) % 70 == 0:
        jax.clear_caches()
