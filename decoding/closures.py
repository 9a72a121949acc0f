"""Runs a function that may close over anything, compiled once for each computation that it turns out to be.

`jax.jit` would remember the function, and with it weights that have since been trained or rebound. Here it is traced
on every call, its arrays become arguments, and the program is looked up by what the trace computes.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .bounded import kept
from .prefixes import is_traced

# These primitives also hold rules for differentiating and batching, which are made anew in each trace and never run.
_BODIES = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "custom_vmap_call": "call"}


def _value_key(value: Any) -> Hashable:
    """Equal only for values that act alike. What cannot be compared is equal to nothing."""
    if hasattr(value, "eqns"):
        return _jaxpr_key(getattr(value, "jaxpr", value)), _value_key(getattr(value, "consts", ()))
    if isinstance(value, list | tuple):
        return tuple(map(_value_key, value))
    if isinstance(value, dict):
        return tuple((name, _value_key(item)) for name, item in value.items())
    if isinstance(value, float | complex) or hasattr(value, "__array__"):
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    try:
        hash(value)
    except TypeError:
        return object()
    return value


def _jaxpr_key(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def atom(variable: Any) -> Hashable:
        if isinstance(variable, core.Literal):
            return variable.aval, _value_key(variable.val)
        return variable.aval, numbers.setdefault(variable, len(numbers))

    def equation(eqn: Any) -> Hashable:
        params = eqn.params.get(_BODIES.get(eqn.primitive.name), eqn.params)
        return eqn.primitive, tuple(map(atom, eqn.invars)), _value_key(params), tuple(map(atom, eqn.outvars))

    inputs = tuple(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))


def _program(jaxpr: Any) -> Callable[..., Any]:
    @jax.jit
    def search(constants: list[Any], arguments: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, constants, *arguments)

    return search


def run_compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, whose arguments and result are pytrees of arrays."""
    leaves = jax.tree.leaves(arguments)
    if is_traced(*leaves):
        return function(*arguments)
    # A new function object, since JAX would reuse an old one's trace.
    traced, shapes = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)(*arguments)
    if is_traced(*traced.consts):
        outputs = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *leaves)
    else:
        outputs = kept(_jaxpr_key(traced.jaxpr), lambda: _program(traced.jaxpr))(traced.consts, leaves)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)
