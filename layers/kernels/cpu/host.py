"""What the processor offers the kernels. Numba's `NUMBA_CPU_FEATURES` can narrow it."""

import llvmlite.binding
from numba.core import config


def _features() -> frozenset[str]:
    listed = config.CPU_FEATURES  # pyright: ignore[reportAttributeAccessIssue]
    if listed is None:
        listed = llvmlite.binding.get_host_cpu_features().flatten()
    return frozenset(name[1:] for name in listed.split(",") if name.startswith("+"))


FEATURES = _features()
_IS_ARM = llvmlite.binding.get_process_triple().startswith(("aarch64", "arm64"))
# Without these, a fused multiply-add or a float16 would be a call to a library.
IS_SUPPORTED = _IS_ARM or {"fma", "f16c"} <= FEATURES
# How many float32 numbers a vector register holds.
LANES = 16 if {"avx512f", "avx512bw"} <= FEATURES else 8 if "avx2" in FEATURES else 4
REGISTERS = 32 if _IS_ARM or LANES == 16 else 16
# One instruction sums four products of bytes.
HAS_VNNI = {16: "avx512vnni", 8: "avxvnni"}.get(LANES) in FEATURES
# One instruction sums two products of bfloat16 numbers. Only AMD's, marked by SSE4a, outruns float32.
HAS_BFLOAT16 = LANES == 16 and {"avx512bf16", "sse4a"} <= FEATURES
