"""`jax.jit` that forgets. Each program holds hundreds of memory mappings, and a process with too many crashes."""

import collections
import dataclasses
import functools
import threading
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


@jax.tree_util.register_static
class _Token:
    """Equal only to itself."""


@jax.jit
def _context() -> _Token:
    """The same token while JAX would reuse a trace: under the same settings, and until it clears its caches."""
    return _Token()


@dataclasses.dataclass
class _Program:
    """A jitted function, and the answers that JAX takes milliseconds to look up for a model's many arrays."""

    jitted: Any
    was_called: bool = False
    latest: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)

    def remembered(self, question: str, arguments: Any, answer: Callable[[], Any]) -> Any:
        key = _context(), [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(arguments)]
        latest = self.latest.get(question)
        if latest is None or latest[0] != key:
            latest = self.latest[question] = key, answer()
        return latest[1]


class BoundedJit:
    """A function that is jitted apart for each shape of its arguments. Its keyword arguments are static.

    All that decodes or scores is compiled through it, so it multiplies float32 in full.
    """

    def __init__(self, function: Callable[..., Any], **jit_options: Any) -> None:
        self._function = function
        self._jit_options = jit_options

    def _program_for(self, *arguments: Any, **static: Hashable) -> _Program:
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple([(getattr(leaf, "shape", ()), getattr(leaf, "dtype", type(leaf))) for leaf in leaves])

        def make() -> _Program:
            def program(*arguments: Any) -> Any:
                with full_float32():
                    return self._function(*arguments, **static)

            program.__name__ = self._function.__name__
            return _Program(jax.jit(program, **self._jit_options))

        return kept((self, structure, shapes, *sorted(static.items())), make)

    def __call__(self, *arguments: Any, **static: Hashable) -> Any:
        program = self._program_for(*arguments, **static)
        if program.was_called:
            return program.jitted(*arguments)
        program.was_called = True
        with while_compiling():
            return program.jitted(*arguments)

    def eval_shape(self, *arguments: Any, **static: Hashable) -> Any:
        """The shapes of the result. A call with such arguments reuses the trace."""
        program = self._program_for(*arguments, **static)
        return program.remembered("shapes", arguments, lambda: program.jitted.eval_shape(*arguments))

    def compiled(self, *arguments: Any, **static: Hashable) -> Any:
        """The program for such arguments, which any thread can run without compiling."""
        program = self._program_for(*arguments, **static)

        def compile_it() -> Any:
            with while_compiling():
                return program.jitted.lower(*arguments).compile()

        return program.remembered("compiled", arguments, compile_it)


def bounded_jit(**jit_options: Any) -> Callable[[Callable[..., Any]], BoundedJit]:
    """A decorator that makes a `BoundedJit`."""
    return functools.partial(BoundedJit, **jit_options)
