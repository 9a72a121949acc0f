"""Lets XLA call a Numba kernel, and shares its chunks among XLA's own threads.

This is all that knows the structures of XLA's foreign function interface, which jaxlib's `xla/ffi/api/c_api.h` defines.
"""

import functools
import hashlib
import os
import pathlib
import pickle
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable
from numba.np.arrayobj import populate_array

from . import host
from .vectors import BFLOAT16, FLOAT16

# Within a major version, the structures only gain fields at their ends.
_MAJOR_VERSION = 0
_MINOR_VERSION = 1
# The fields that are used, by their places among each structure's 8-byte words.
_FRAME_EXTENSION, _FRAME_API, _FRAME_CONTEXT, _FRAME_ARGUMENTS, _FRAME_RESULTS = 1, 2, 3, 9, 14
_BUFFER_DATA, _BUFFER_DIMENSIONS = 3, 5
_EXTENSION_TYPE, _EXTENSION_METADATA, _METADATA_VERSION, _METADATA_TRAITS = 1, 3, 3, 4
_API_SCHEDULE = 17
_ASKS_FOR_METADATA = 1
# Our own record of one call, which lasts until the last thread has let go of it.
_FRAME, _CHUNKS, _NEXT_CHUNK, _DONE_CHUNKS, _NEXT_WORKER, _HOLDERS, _SCHEDULE_ARGUMENTS, _JOB_WORDS = *range(7), 11
_SPINS_BEFORE_YIELDING = 20_000

# The most threads that work on one call. A kernel's scratch arrays have a row for each.
WORKERS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
OPTIONS: Any = {"error_model": "numpy", "_nrt": False}
_STAND_INS = {"bfloat16": BFLOAT16.name, "float16": FLOAT16.name, "bool": "uint8"}
_WORD = ir.IntType(64)
_lock = threading.Lock()

_malloc = types.ExternalFunction("malloc", types.int64(types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))
_sched_yield = types.ExternalFunction("sched_yield", types.int32())

_intrinsic: Any = intrinsic(prefer_literal=True)
# The decorator of a kernel's functions.
compiled: Any = register_jitable(forceinline=True, **OPTIONS)


@functools.cache
def is_usable() -> bool:
    """Whether the kernels can run on this processor, and jaxlib's interface is the one this file was written for."""
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return host.IS_SUPPORTED and re.findall(r"#define XLA_FFI_API_MAJOR (\d+)", header) == [str(_MAJOR_VERSION)]


def _word_at(builder: Any, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, _WORD.as_pointer()), [_WORD(index) if type(index) is int else index])


@_intrinsic
def _read(_: Any, address: Any, index: Any) -> Any:
    def generate(_: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_word_at(builder, *values), "acquire", 8)

    return types.int64(types.int64, types.int64), generate


@_intrinsic
def _write(_: Any, address: Any, index: Any, value: Any) -> Any:
    def generate(_: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _word_at(builder, *values[:2]))

    return types.void(types.int64, types.int64, types.int64), generate


@_intrinsic
def _add(_: Any, address: Any, index: Any, amount: Any) -> Any:
    """Adds to a word atomically, and gives what it held before."""

    def generate(_: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", _word_at(builder, *values[:2]), values[2], "acq_rel")

    return types.int64(types.int64, types.int64, types.int64), generate


@_intrinsic
def _invoke(_: Any, function: Any, argument: Any) -> Any:
    def generate(_: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.call(builder.inttoptr(values[0], ir.FunctionType(_WORD, [_WORD]).as_pointer()), values[1:])

    return types.int64(types.int64, types.int64), generate


@_intrinsic
def _address_of(_: Any, symbol: Any) -> Any:
    """Looked up when the code is loaded, since code that held an address could not be kept on disk."""

    def generate(_: Any, builder: Any, *__: Any) -> Any:
        signature = ir.FunctionType(_WORD, [_WORD])
        return builder.ptrtoint(cgutils.get_or_insert_function(builder.module, signature, symbol.literal_value), _WORD)

    return types.int64(symbol), generate


@_intrinsic
def _arrays(_: Any, frame: Any, layout: Any) -> Any:
    """A call's arguments and then its results. A `layout` reads like "float32:2 uint8:1 -> float32:2"."""
    sides = [[entry.split(":") for entry in side.split()] for side in layout.literal_value.split("->")]
    kinds = [[types.Array(getattr(types, name), int(rank), "C") for name, rank in side] for side in sides]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def word(address: Any, index: int) -> Any:
            return builder.load(_word_at(builder, address, index))

        def array_of(buffer: Any, kind: Any) -> Any:
            array = context.make_array(kind)(context, builder)
            shape = [word(word(buffer, _BUFFER_DIMENSIONS), axis) for axis in range(kind.ndim)]
            size = _WORD(kind.dtype.bitwidth // 8)
            strides = [functools.reduce(builder.mul, shape[axis + 1 :], size) for axis in range(kind.ndim)]
            data = builder.inttoptr(word(buffer, _BUFFER_DATA), array.data.type)
            populate_array(array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
            return array._getvalue()

        arrays = [
            array_of(word(word(values[0], field), index), kind)
            for field, side in zip((_FRAME_ARGUMENTS, _FRAME_RESULTS), kinds, strict=True)
            for index, kind in enumerate(side)
        ]
        return context.make_tuple(builder, signature.return_type, arrays)

    return types.Tuple([*kinds[0], *kinds[1]])(types.int64, layout), generate


@compiled
def _described_itself(frame: int) -> bool:
    """On registering, XLA calls a handler once to ask for its version."""
    extension = _read(frame, _FRAME_EXTENSION)
    if extension == 0 or _read(extension, _EXTENSION_TYPE) & 0xFFFFFFFF != _ASKS_FOR_METADATA:
        return False
    metadata = _read(extension, _EXTENSION_METADATA)
    _write(metadata, _METADATA_VERSION, _MAJOR_VERSION | _MINOR_VERSION << 32)
    _write(metadata, _METADATA_TRAITS, 0)
    return True


@compiled
def _let_go(job: int) -> None:
    if _add(job, _HOLDERS, -1) == 1:
        _free(job)


@compiled
def _share(frame: int, task: int, chunks: int, workers: int) -> None:
    """Runs a task here and on the pool. Threads take chunks as they come, so none waits for one that is asleep."""
    helpers = min(chunks, workers) - 1
    job = _malloc(8 * _JOB_WORDS)
    # After the counters, the arguments of XLA_FFI_ThreadPool_Schedule.
    words = (frame, chunks, 0, 0, 0, helpers + 2, 40, 0, _read(frame, _FRAME_CONTEXT), task, job)
    for index in range(_JOB_WORDS):
        _write(job, index, words[index])
    for _ in range(helpers):
        if _invoke(_read(_read(frame, _FRAME_API), _API_SCHEDULE), job + 8 * _SCHEDULE_ARGUMENTS) != 0:
            _let_go(job)
    _invoke(task, job)
    spins = 0
    while _read(job, _DONE_CHUNKS) < chunks:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            _sched_yield()
    _let_go(job)


@functools.cache
def _version() -> str:
    """A digest of all that the machine code depends on. By itself, Numba would watch only this file."""
    sources = [path.read_bytes() for path in sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))]
    return hashlib.sha256(repr((sources, sorted(host.FEATURES))).encode()).hexdigest()


def _machine_code(function: Any, name: str) -> Any:
    # The name is that of the cache's files, which two processes must not share for different code.
    function.__qualname__ = name
    compile_with = functools.partial(numba.cfunc, types.int64(types.int64), **OPTIONS)
    try:
        return compile_with(cache=True)(function)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):  # No folder can be written, or it is damaged.
        return compile_with()(function)


@functools.cache
def _registered(prepare: Any, run: Any, layout: str, workers: int) -> tuple[str, Any]:
    """The name under which XLA knows a kernel for these types, and the code that must stay alive."""
    identity = f"{_version()} {run.__module__} {run.__name__} {layout} {workers}"
    name = f"decodax_{run.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    symbol = f"{name}_task"

    def task(job: int) -> int:
        worker = _add(job, _NEXT_WORKER, 1)
        chunks = _read(job, _CHUNKS)
        chunk = _add(job, _NEXT_CHUNK, 1)
        while chunk < chunks:
            run(chunk, chunks, worker, _arrays(_read(job, _FRAME), layout))
            _add(job, _DONE_CHUNKS, 1)
            chunk = _add(job, _NEXT_CHUNK, 1)
        _let_go(job)
        return 0

    def handler(frame: int) -> int:
        if not _described_itself(frame):
            _share(frame, _address_of(symbol), max(prepare(_arrays(frame, layout)), 1), workers)
        return 0

    task_code = _machine_code(task, symbol)
    llvmlite.binding.add_symbol(symbol, task_code.address)
    handler_code = _machine_code(handler, name)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler_code.ctypes), platform="cpu")
    return name, (task_code, handler_code)


def call(
    prepare: Callable[..., Any], run: Callable[..., Any], arguments: Sequence[Any], results: Sequence[Any]
) -> Sequence[jax.Array]:
    """Runs a kernel inside a JAX program, and gives arrays of the shapes and dtypes of `results`.

    Args:
        prepare: `(arrays) -> the number of chunks` runs first, alone. `arrays` are the arguments and then the results.
        run: `(chunk, chunks, worker, arrays)` runs once for each chunk, on any thread.
    """

    def described(arrays: Sequence[Any]) -> str:
        names = [np.dtype(array.dtype).name for array in arrays]
        return " ".join(f"{_STAND_INS.get(name, name)}:{array.ndim}" for name, array in zip(names, arrays, strict=True))

    with _lock:
        name, _ = _registered(prepare, run, f"{described(arguments)} -> {described(results)}", WORKERS)
    return jax.ffi.ffi_call(name, results)(*arguments)
