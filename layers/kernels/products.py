"""The products with a weight [outputs, inputs]: each in plain JAX, and the kernel that stands in for it.

The kernels leave a row zero if it is not `used`. Plain JAX gains nothing by that, and computes it. With a `used`
of None, all the rows are.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int8

from ..checks import AnyArray
from . import platform
from .choice import kernel_or_reference

# The kernels work on several outputs at once.
_FEWEST_OUTPUTS = 8
# XLA repacks the weight for each product, and from about this many rows on is faster all the same.
_ROWS_FOR_XLA = 1024
INT8_STEP = np.float32(1 / 127)
SMALLEST_INT8_STEP = np.float32(1e-30)


def int8_steps(rows: Any) -> Any:
    """For each row of a NumPy or JAX array, the step at which its largest magnitude is the largest integer."""
    return (abs(rows).max(axis=1, keepdims=True) * INT8_STEP).clip(min=SMALLEST_INT8_STEP)


def _float_reference(x: Any, used: Any, weight: Any) -> Any:
    return jnp.einsum("ri,oi->ro", x, weight.astype(x.dtype), preferred_element_type=jnp.float32)


def _int8_reference(x: Any, used: Any, integers: Any, scale: Any) -> Any:
    steps = int8_steps(x)
    if platform.current().maximum_drops_nan:
        # Rounding would lose the NaN too.
        steps = jnp.where(jnp.isnan(x).any(axis=1, keepdims=True), jnp.nan, steps)
    rounded = jnp.round(x / steps).astype(jnp.int8)
    return jnp.einsum("ri,oi->ro", rounded, integers, preferred_element_type=jnp.int32) * steps * scale.T


def _float_kernel(*arguments: Any) -> Any:
    from .cpu import projection

    return projection.project(*arguments)


def _int8_kernel(*arguments: Any) -> Any:
    from .cpu import projection

    return projection.project_int8(*arguments)


def _suits_kernel(x: Any, weight: Any) -> bool:
    # Sizes are symbols when a program is exported for any batch.
    return isinstance(x.size, int) and x.size > 0 and len(weight) >= _FEWEST_OUTPUTS and weight.dtype.itemsize <= 4


def _rows_in_use(x: Any, used: Any) -> Any:
    return jnp.ones(len(x), bool) if used is None else used


def float_product(
    x: Float[AnyArray, "rows inputs"], used: Bool[AnyArray, " rows"] | None, weight: Float[AnyArray, "outputs inputs"]
) -> Float[Array, "rows outputs"]:
    """`x @ weight.T`, summed in float32. The weight's type is that of `x`, or a narrower one."""
    if not _suits_kernel(x, weight) or (used is None and len(x) >= _ROWS_FOR_XLA and x.dtype == jnp.float32):
        return _float_reference(x, used, weight)
    return kernel_or_reference(_float_kernel, _float_reference, x, _rows_in_use(x, used), weight)


def int8_product(
    x: Float[AnyArray, "rows inputs"],
    used: Bool[AnyArray, " rows"] | None,
    integers: Int8[AnyArray, "outputs inputs"],
    scale: Float[AnyArray, "outputs 1"],
) -> Float[Array, "rows outputs"]:
    """`x @ (integers * scale).T`, with each row of `x` rounded to integers too."""
    if not _suits_kernel(x, integers):
        return _int8_reference(x, used, integers, scale)
    return kernel_or_reference(_int8_kernel, _int8_reference, x, _rows_in_use(x, used), integers, scale)
