"""The exponential of a register, for softmaxes."""

import math
from typing import Any

import numpy as np

from .ffi import compiled
from .vectors import as_exponent, maximum, multiply_add, splat

# Its power of two has the exponent field 0, so it and all below it give exactly 0.
_LOWEST = np.float32(-88)
# Adding this leaves a number's nearest integer, plus the exponent's bias, in the lowest bits.
_ROUNDER = np.float32(1.5 * 2**23 + 127)
_LOG2_E = np.float32(1 / math.log(2))
# ln 2 in two parts, the first of which multiplies an exponent exactly.
_LN2_HIGH = np.float32(355 / 512)
_LN2_LOW = np.float32(math.log(2) - 355 / 512)
_TAYLOR = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))


@compiled
def exp(x: Any) -> Any:
    """e to the power of each lane, none of which may be above 0. NaN stays NaN."""
    x = maximum(x, splat(_LOWEST))
    rounded = multiply_add(splat(_ROUNDER), x, splat(_LOG2_E))
    exponent = rounded - splat(_ROUNDER)
    rest = multiply_add(x, exponent, splat(-_LN2_HIGH))
    rest = multiply_add(rest, exponent, splat(-_LN2_LOW))
    series = splat(_TAYLOR[0])
    for coefficient in _TAYLOR[1:]:
        series = multiply_add(splat(coefficient), series, rest)
    return series * as_exponent(rounded)
