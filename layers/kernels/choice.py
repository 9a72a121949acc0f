"""Chooses between a kernel and the plain JAX that defines it, at the last moment: when a program is lowered.

Only then is it known where the program runs. Gradients and `vmap` take the plain JAX before that.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

# Part of the key of JAX's caches, so that a program traced under one setting never serves the other.
_allowed = jax.make_user_context(default_value=True)


@contextlib.contextmanager
def plain_jax() -> Iterator[None]:
    """Within this context, decodax computes in plain JAX, without its kernels.

    >>> with decodax.plain_jax():
    ...     exported = jax.export.export(jax.jit(translate))(token_ids)
    """
    with _allowed(False):
        yield


def _host_runs_kernels() -> bool:
    from .cpu import ffi  # Numba takes a while to import.

    return ffi.is_usable()


def kernels_run() -> bool:
    """Whether a program for one CPU device would now call the kernels."""
    return _allowed.value and _host_runs_kernels()


@dataclasses.dataclass(frozen=True)
class _OfLeaves:
    """A function of pytrees, as one from their leaves to its result's."""

    function: Callable[..., Any]
    structure: Any

    def __call__(self, *leaves: Any) -> list[Any]:
        return jax.tree.leaves(self.function(*jax.tree.unflatten(self.structure, leaves)))


_choice = core.Primitive("kernel_or_reference")
_choice.multiple_results = True


@_choice.def_abstract_eval
def _shapes(*_: Any, reference: Any, **_kernel: Any) -> Sequence[Any]:
    return reference.out_avals


@_choice.def_impl
def _without_jit(*leaves: Any, reference: Any, **_kernel: Any) -> Sequence[Any]:
    return core.jaxpr_as_fun(reference)(*leaves)


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], *, reference: Any, **_kernel: Any) -> Any:
    moving = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: Any) -> Sequence[Any]:
        given = dict(zip(moving, values, strict=True))
        return core.jaxpr_as_fun(reference)(*(given.get(index, primal) for index, primal in enumerate(primals)))

    return jax.jvp(of_moving, [primals[index] for index in moving], [tangents[index] for index in moving])


def _map(leaves: Sequence[Any], axes: Sequence[int | None], *, reference: Any, **_kernel: Any) -> Any:
    results = jax.vmap(core.jaxpr_as_fun(reference), in_axes=tuple(axes))(*leaves)
    return results, [0] * len(results)


def _lower_reference(context: Any, *operands: Any, reference: Any, **_kernel: Any) -> Any:
    return mlir.lower_fun(core.jaxpr_as_fun(reference))(context, *operands)


def _lower_on(platform: str, context: Any, *operands: Any, reference: Any, kernel: _OfLeaves, target: str) -> Any:
    # XLA cannot split a kernel among devices, and an exported program could not carry one.
    on_one_device = getattr(context.module_context.axis_context, "num_devices", None) == 1
    exporting = context.module_context.lowering_parameters.for_export
    if platform == target and on_one_device and not exporting and (target != "cpu" or _host_runs_kernels()):
        return mlir.lower_fun(kernel)(context, *operands)
    return _lower_reference(context, *operands, reference=reference)


ad.primitive_jvps[_choice] = _differentiate
batching.primitive_batchers[_choice] = _map
mlir.register_lowering(_choice, _lower_reference)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_choice, functools.partial(_lower_on, _platform), platform=_platform)


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="target", inline=True)
def kernel_or_reference(
    kernel: Callable[..., Any], reference: Callable[..., Any], *arguments: Any, target: str = "cpu"
) -> Any:
    """`reference(*arguments)`, which `kernel` computes in its place on the `target` platform. Both must be hashable."""
    if not _allowed.value:
        return reference(*arguments)
    traced, shapes = jax.make_jaxpr(reference, return_shape=True)(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    results = _choice.bind(*leaves, reference=traced, kernel=_OfLeaves(kernel, structure), target=target)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
