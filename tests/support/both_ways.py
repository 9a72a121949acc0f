"""Runs a function on the CPU kernels, and in plain JAX."""

import jax

import decodax


def both_ways(function, *arguments):
    """The kernels' result, and the reference's. It fails unless the first program calls a kernel, and only that one."""
    fast = jax.jit(function).lower(*arguments)
    with decodax.plain_jax():
        plain = jax.jit(function).lower(*arguments)
    assert "@decodax_" in fast.as_text()
    assert "@decodax_" not in plain.as_text()
    return jax.device_get([program.compile()(*arguments) for program in (fast, plain)])
