"""Loops and branches that stay on the device. On a GPU, each test of a condition waits for the host."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from ..layers.kernels import platform

_State = TypeVar("_State")


def repeat_while(
    going: Callable[[_State], Any], turn: Callable[[_State], _State], state: _State, *, at_most: int
) -> _State:
    """Takes turns while `going`, which must end within `at_most` of them. Further turns must do no harm."""
    if platform.current().far_from_host:
        return jax.lax.fori_loop(0, at_most, lambda _, state: turn(state), state, unroll=True)
    return jax.lax.while_loop(going, turn, state)


def if_needed(needed: Any, change: Callable[[_State], _State], state: _State) -> _State:
    """`change(state)`, which must equal `state` unless it is `needed`."""
    if platform.current().far_from_host:
        return change(state)
    return jax.lax.cond(needed, change, lambda state: state, state)


def step_while(going: Callable[[_State], Any], step: Callable[[_State], _State], state: _State, stride: int) -> _State:
    """Takes `stride` steps at a time while `going`."""

    def several(state: _State) -> _State:
        return jax.lax.fori_loop(0, stride, lambda _, state: step(state), state)

    return jax.lax.while_loop(going, step if stride == 1 else several, state)
