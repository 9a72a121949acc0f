"""`jax.jit` that forgets. Each program holds hundreds of memory mappings, and a process with too many crashes."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from ..layers.kernels.precision import full_float32
from .notice import while_compiling

# How many programs are kept, among all the functions. The least recently used is released first.
MOST_PROGRAMS = 128

_kept: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_lock = threading.Lock()


def kept(key: Hashable, make: Callable[[], Any]) -> Any:
    """The jitted function under a key, made if it is not kept. JAX frees a function's programs along with it."""
    with _lock:
        if key not in _kept:
            _kept[key] = make()
        _kept.move_to_end(key)
        found = _kept[key]
        while len(_kept) > MOST_PROGRAMS:
            _kept.popitem(last=False)
        return found


class BoundedJit:
    """A function that is jitted apart for each shape of its arguments. Its keyword arguments are static.

    All that decodes or scores is compiled through it, so it multiplies float32 in full.
    """

    def __init__(self, function: Callable[..., Any], **jit_options: Any) -> None:
        self._function = function
        self._jit_options = jit_options
        self._called: weakref.WeakSet[Any] = weakref.WeakSet()

    def jitted_for(self, *arguments: Any, **static: Hashable) -> Any:
        """The jitted function of the positional arguments, to call, lower or trace with arguments like these."""
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple((getattr(leaf, "shape", ()), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)

        def make() -> Any:
            def program(*arguments: Any) -> Any:
                with full_float32():
                    return self._function(*arguments, **static)

            program.__name__ = self._function.__name__
            return jax.jit(program, **self._jit_options)

        return kept((self, structure, shapes, *sorted(static.items())), make)

    def __call__(self, *arguments: Any, **static: Hashable) -> Any:
        jitted = self.jitted_for(*arguments, **static)
        if jitted in self._called:
            return jitted(*arguments)
        self._called.add(jitted)
        with while_compiling():
            return jitted(*arguments)

    def eval_shape(self, *arguments: Any, **static: Hashable) -> Any:
        """The shapes of the result. A call with such arguments reuses the trace."""
        return self.jitted_for(*arguments, **static).eval_shape(*arguments)

    def compiled(self, *arguments: Any, **static: Hashable) -> Any:
        """The program for such arguments, which any thread can run without compiling."""
        with while_compiling():
            return self.jitted_for(*arguments, **static).lower(*arguments).compile()


def bounded_jit(**jit_options: Any) -> Callable[[Callable[..., Any]], BoundedJit]:
    """A decorator that makes a `BoundedJit`."""
    return functools.partial(BoundedJit, **jit_options)
