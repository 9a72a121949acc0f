"""Loops and branches that stay on the device. On a GPU, each test of a condition waits for the host."""

from collections.abc import Callable
from typing import Any

import jax

from ..layers.kernels import platform


def repeat_while[State](
    going: Callable[[State], Any], turn: Callable[[State], State], state: State, *, at_most: int
) -> State:
    """Takes turns while `going`, which must end within `at_most` of them. Further turns must do no harm."""
    if platform.current().far_from_host:
        return jax.lax.fori_loop(0, at_most, lambda _, state: turn(state), state, unroll=True)
    return jax.lax.while_loop(going, turn, state)


def if_needed[State](needed: Any, change: Callable[[State], State], state: State) -> State:
    """`change(state)`, which must equal `state` unless it is `needed`."""
    if platform.current().far_from_host:
        return change(state)
    return jax.lax.cond(needed, change, lambda state: state, state)


def step_while[State](
    going: Callable[[State], Any], step: Callable[[State], State], state: State, stride: int
) -> State:
    """Takes `stride` steps at a time while `going`."""

    def several(state: State) -> State:
        return jax.lax.fori_loop(0, stride, lambda _, state: step(state), state)

    return jax.lax.while_loop(going, step if stride == 1 else several, state)
