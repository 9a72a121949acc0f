"""Vector registers as values in Numba, and the few operations on them. All the kernels' arithmetic in LLVM is here.

A `Vectors` value is a fixed number of registers, so that a whole tile of sums stays out of memory.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .host import LANES

# Numba has no 16-bit floats, so their arrays are integers of these types.
BFLOAT16 = np.dtype(np.uint16)
FLOAT16 = np.dtype(np.int16)

_INT = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_INT, LANES)
# What a register may hold. "pairs" are bfloat16 numbers.
_KINDS = {
    "floats": _FLOATS,
    "ints": _INTS,
    "pairs": ir.VectorType(ir.IntType(16), 2 * LANES),
    "shorts": ir.VectorType(ir.IntType(16), 2 * LANES),
    "bytes": ir.VectorType(ir.IntType(8), 4 * LANES),
}


class Vectors(types.Type):
    """The Numba type of `count` registers of one kind."""

    def __init__(self, kind: str, count: int) -> None:
        self.kind = kind
        self.count = count
        super().__init__(f"Vectors({kind}, {count})")


@register_model(Vectors)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vectors: Vectors) -> None:
        super().__init__(manager, vectors, ir.ArrayType(_KINDS[vectors.kind], vectors.count))


def _operation(describe: Callable[..., Any]) -> Any:
    """An intrinsic from `describe(typing context, *types) -> (signature, emit)`.

    `emit(builder, *values)` takes and gives `Vectors` as lists of registers, and tuples as lists. It takes an array as
    a function from an index to that element's address.
    """

    def unpacked(context: Any, builder: Any, kind: Any, value: Any) -> Any:
        if isinstance(kind, Vectors | types.BaseTuple):
            return cgutils.unpack_tuple(builder, value)
        if isinstance(kind, types.Array):
            array = context.make_array(kind)(context, builder, value)
            return lambda *index: cgutils.get_item_pointer(context, builder, kind, array, index)
        return value

    def typer(*kinds: Any) -> Any:
        signature, emit = describe(*kinds)

        def generate(context: Any, builder: Any, _: Any, values: Sequence[Any]) -> Any:
            pairs = zip(signature.args, values, strict=True)
            result = emit(builder, *(unpacked(context, builder, *pair) for pair in pairs))
            return cgutils.pack_array(builder, result) if isinstance(result, list) else context.get_dummy_value()

        return signature, generate

    typer.__wrapped__ = describe  # pyright: ignore[reportFunctionMemberAccess]
    typer.__name__ = describe.__name__
    return intrinsic(prefer_literal=True)(typer)


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), values)


def _shuffled(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(lanes))(list(lanes)))


def _splat(builder: Any, value: Any, count: int = LANES) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT(0))
    return _shuffled(builder, single, single, [0] * count)


def _read(builder: Any, address: Any, count: int, size: Any) -> Any:
    """`count` elements, of which only the first `size` are read. The others are zero."""
    stored = ir.VectorType(address.type.pointee, count)
    wanted = _splat(builder, builder.trunc(size, _INT), count)
    mask = builder.icmp_signed("<", wanted.type(list(range(count))), wanted)
    name = f"masked.load.v{count}{stored.element.intrinsic_name}.p0"
    return _call(builder, name, stored, address, _INT(1), mask, stored(None))


def _converted(builder: Any, stored: Any, dtype: Any, kind: str) -> Any:
    """A register of this kind, from elements of `dtype`."""
    if stored.type == _KINDS[kind]:
        return stored
    if kind == "shorts":
        return builder.sext(stored, _KINDS[kind])
    if str(dtype) == FLOAT16.name:
        return builder.fpext(builder.bitcast(stored, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)
    return builder.bitcast(builder.shl(builder.zext(stored, _INTS), _INTS(16)), _FLOATS)


@_operation
def zeros(_: Any, count: Any) -> Any:
    """`count` registers of zeros."""
    return Vectors("floats", count.literal_value)(count), lambda *_: [_FLOATS(None)] * count.literal_value


@_operation
def splat(_: Any, value: Any) -> Any:
    """A number in every lane of one register."""
    return Vectors("floats", 1)(types.float32), lambda builder, value: [_splat(builder, value)]


@_operation
def load(_: Any, matrix: Any, rows: Any, column: Any, size: Any, kind: Any) -> Any:
    """A register of this `kind` from each of the rows: `size` elements from `column` on, and then zeros."""
    name = kind.literal_value

    def emit(builder: Any, at: Any, rows: Any, column: Any, size: Any, _: Any) -> Any:
        stored = [_read(builder, at(row, column), _KINDS[name].count, size) for row in rows]
        return [_converted(builder, one, matrix.dtype, name) for one in stored]

    rows = types.UniTuple(types.intp, len(rows))
    return Vectors(name, len(rows))(matrix, rows, types.intp, types.intp, kind), emit


@_operation
def store(_: Any, matrix: Any, rows: Any, column: Any, size: Any, vectors: Any) -> Any:
    """Writes the first `size` lanes of each register to its row, from `column` on. `size` is a constant."""

    def emit(builder: Any, at: Any, rows: Any, column: Any, _: Any, registers: Any) -> None:
        for row, register in zip(rows, registers, strict=True):
            lanes = _shuffled(builder, register, register, range(size.literal_value))
            builder.store(lanes, builder.bitcast(at(row, column), lanes.type.as_pointer()), align=4)

    return types.void(matrix, types.UniTuple(types.intp, len(rows)), types.intp, size, vectors), emit


@_operation
def broadcast(_: Any, matrix: Any, rows: Any, columns: Any) -> Any:
    """A register for each of the rows and then each of the columns, with that element in every lane."""

    def emit(builder: Any, at: Any, rows: Any, columns: Any) -> Any:
        elements = [builder.load(at(row, column)) for row in rows for column in columns]
        return [builder.bitcast(_splat(builder, element), _FLOATS) for element in elements]

    indices = [types.UniTuple(types.intp, len(index)) for index in (rows, columns)]
    return Vectors("floats", len(rows) * len(columns))(matrix, *indices), emit


@_operation
def run_of(_: Any, first: Any, count: Any) -> Any:
    """`count` consecutive indices, as a tuple. `count` is a constant."""

    def emit(builder: Any, first: Any, _: Any) -> Any:
        return [builder.add(first, first.type(offset)) for offset in range(count.literal_value)]

    return types.UniTuple(types.intp, count.literal_value)(types.intp, count), emit


@_operation
def prefetch(_: Any, matrix: Any, offset: Any) -> Any:
    """Asks for the cache line `offset` bytes into a matrix. Past its end, this does nothing."""

    def emit(builder: Any, at: Any, offset: Any) -> None:
        start = builder.bitcast(at(offset.type(0), offset.type(0)), cgutils.voidptr_t)
        _call(builder, "prefetch.p0", ir.VoidType(), builder.gep(start, [offset]), _INT(0), _INT(2), _INT(1))

    return types.void(matrix, types.intp), emit


def _multiply_add(builder: Any, kind: str, total: Any, left: Any, right: Any) -> Any:
    """Integer sums travel as the bits of floats."""
    bits = 32 * LANES
    if kind == "floats":
        return _call(builder, f"fma.v{LANES}f32", _FLOATS, left, right, total)
    if kind == "pairs":
        pairs = [builder.bitcast(one, ir.VectorType(_Bfloat(), 2 * LANES)) for one in (left, right)]
        return _call(builder, f"x86.avx512bf16.dpbf16ps.{bits}", _FLOATS, total, *pairs)
    total = builder.bitcast(total, _INTS)
    if kind == "bytes":
        operands = [builder.bitcast(one, _INTS) for one in (builder.xor(right, right.type(-128)), left)]
        return builder.bitcast(_call(builder, f"x86.avx512.vpdpbusd.{bits}", _INTS, total, *operands), _FLOATS)
    wide = ir.VectorType(_INT, 2 * LANES)
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    even, odd = (_shuffled(builder, products, products, range(start, 2 * LANES, 2)) for start in (0, 1))
    return builder.bitcast(builder.add(total, builder.add(even, odd)), _FLOATS)


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


@_operation
def multiply_add(_: Any, sums: Any, left: Any, right: Any) -> Any:
    """Adds the product of each left register with each right one to its sum. Narrow neighbours share a lane.

    Under "bytes", each right number counts 128 too high, since the instruction takes that side without a sign.
    """

    def emit(builder: Any, totals: Any, lefts: Any, rights: Any) -> Any:
        pairs = [(one, other) for one in lefts for other in rights]
        return [_multiply_add(builder, left.kind, total, *pair) for total, pair in zip(totals, pairs, strict=True)]

    return sums(sums, left, right), emit


def _folded(builder: Any, registers: list[Any], add: Callable[[Any, Any], Any]) -> list[Any]:
    """Registers whose lanes hold these registers' totals, in order. Every total is summed in the same order."""
    size = LANES
    while size > 1:
        low = [start + lane for start in range(0, 2 * LANES, size) for lane in range(size // 2)]
        high = [lane + size // 2 for lane in low]
        pairs = zip(registers[::2], [*registers[1::2], registers[-1]], strict=False)
        registers = [add(_shuffled(builder, *pair, low), _shuffled(builder, *pair, high)) for pair in pairs]
        size //= 2
    return registers


@_operation
def totals(_: Any, sums: Any, per_row: Any, kind: Any) -> Any:
    """A register for each `per_row` of the sums, whose first lanes hold their totals. `kind` is what was multiplied."""
    width = per_row.literal_value
    exact = kind.literal_value in ("bytes", "shorts")

    def emit(builder: Any, registers: Any, *_: Any) -> Any:
        if exact:
            registers = [builder.bitcast(register, _INTS) for register in registers]
        folded = _folded(builder, registers, builder.add if exact else builder.fadd)
        rows = []
        for start in range(0, sums.count, width):
            index, lane = divmod(start, LANES)
            following = folded[min(index + 1, len(folded) - 1)]
            rows.append(_shuffled(builder, folded[index], following, range(lane, lane + LANES)))
        return [builder.bitcast(row, _FLOATS) for row in rows]

    return Vectors("floats", sums.count // width)(sums, per_row, kind), emit


@_operation
def as_floats(_: Any, sums: Any, excess: Any) -> Any:
    """Integer sums as floats, after taking off the integers whose bits `excess` holds."""

    def emit(builder: Any, registers: Any, excesses: Any) -> Any:
        pairs = [[builder.bitcast(one, _INTS) for one in pair] for pair in zip(registers, excesses, strict=True)]
        return [builder.sitofp(builder.sub(*pair), _FLOATS) for pair in pairs]

    return sums(sums, excess), emit


@_operation
def where(_: Any, bits: Any, chosen: Any, other: Any) -> Any:
    """`chosen`'s lanes where `bits` has a bit set, counted through its registers, and elsewhere those of `other`."""

    def emit(builder: Any, bits: Any, chosen: Any, other: Any) -> Any:
        registers = []
        for index, register in enumerate(chosen):
            own = builder.and_(_splat(builder, bits), _INTS([1 << index * LANES + lane for lane in range(LANES)]))
            registers.append(builder.select(builder.icmp_signed("!=", own, _INTS(None)), register, other[0]))
        return registers

    return chosen(types.int32, chosen, other), emit


@_operation
def as_exponent(_: Any, vectors: Any) -> Any:
    """The floats whose exponent fields are these floats' lowest bits."""

    def emit(builder: Any, registers: Any) -> Any:
        return [builder.bitcast(builder.shl(builder.bitcast(one, _INTS), _INTS(23)), _FLOATS) for one in registers]

    return vectors(vectors), emit


def _elementwise(function: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    """Defines a Python operator lane by lane. A single register on the right serves all those on the left."""

    @type_callable(function)
    def _(_: Any) -> Any:
        return lambda left, right: left if isinstance(left, Vectors) and isinstance(right, Vectors) else None

    @lower_builtin(function, Vectors, Vectors)
    def _(_: Any, builder: Any, signature: Any, values: Any) -> Any:
        lefts, rights = (cgutils.unpack_tuple(builder, value) for value in values)
        pairs = zip(lefts, rights * len(lefts) if len(rights) == 1 else rights, strict=True)
        return cgutils.pack_array(builder, [emit(builder, *pair) for pair in pairs])


def maximum(left: Any, right: Any) -> Any:
    """The larger number in each lane. Where either is NaN, the left one."""
    raise NotImplementedError("only compiled code can call this")


_elementwise(operator.add, ir.IRBuilder.fadd)
_elementwise(operator.sub, ir.IRBuilder.fsub)
_elementwise(operator.mul, ir.IRBuilder.fmul)
_elementwise(maximum, lambda builder, left, right: builder.select(builder.fcmp_ordered("<", left, right), right, left))
