"""float32 means float32 when decoding. By default, a GPU multiplies it as TF32 and a TPU as bfloat16."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Within this context, or a function that it decorates, products keep all their bits, unless the user chose."""
    chosen = jax.default_matmul_precision.value
    with jax.default_matmul_precision(chosen or "float32"):
        yield
