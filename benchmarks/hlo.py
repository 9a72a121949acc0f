"""Counts what a program that XLA compiled for a GPU does, from its text."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<result>.*?) (?P<opcode>[a-z][a-z-]*)\((?P<rest>.*)")
_ARRAY = re.compile(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_KERNELS = {"fusion", "custom-call", "copy", "sort"}


def _elements(dimensions: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", dimensions)))


class Instruction(NamedTuple):
    name: str
    result: str
    opcode: str
    rest: str

    @property
    def sizes(self) -> list[int]:
        """The bytes of each array of its result. A library's scratch space is left out."""
        arrays = _ARRAY.findall(self.result)[: 1 if "__cublas" in self.rest else None]
        return [_elements(dimensions) * int(bits or 8) // 8 for bits, dimensions in arrays]

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([^\s,]+)", self.rest.partition(")")[0])

    @property
    def callee(self) -> str:
        """The computation that it runs: a loop's body, the last branch, or what is fused."""
        return re.search(r"(?:body=|calls=|to_apply=|branch_computations={[^}]*)%([^\s,}]+)", self.rest)[1]

    @property
    def turns(self) -> int | None:
        """A loop's count, if the compiler knows it."""
        found = re.search(r'"known_trip_count":{"n":"(\d+)"', self.rest)
        return found and int(found[1])


class Program:
    """A compiled program's instructions, by computation."""

    def __init__(self, text: str) -> None:
        self._computations: dict[str, list[Instruction]] = collections.defaultdict(list)
        name = ""
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) .*{$", line):
                name = "entry" if header[1] else header[2]
            elif found := _INSTRUCTION.match(line):
                self._computations[name].append(Instruction(**found.groupdict()))
        self._named = {one.name: one for computation in self._computations.values() for one in computation}

    def main_loop(self) -> str:
        """The name of the body of the program's first loop."""
        return next(one.callee for one in self._computations["entry"] if one.opcode == "while")

    def _run(self, name: str) -> Iterator[Instruction]:
        """What runs in a computation, with each turn of a loop whose count is known."""
        for one in self._computations[name]:
            yield one
            if one.opcode in ("while", "conditional", "call"):
                yield from list(self._run(one.callee)) * (one.turns or 1)

    def _parts(self, kernel: Instruction) -> list[Instruction]:
        return self._computations[kernel.callee] if kernel.opcode == "fusion" else [kernel]

    def kernels(self, name: str = "entry") -> list[Instruction]:
        return [one for one in self._run(name) if one.opcode in _KERNELS]

    def waits(self, name: str = "entry") -> int:
        """How many branches and loops of unknown count a computation has. Each waits for the host at least once."""
        return sum(one.opcode in ("while", "conditional") and one.turns is None for one in self._run(name))

    def bytes_moved(self, kernel: Instruction) -> int:
        """An estimate, which counts a part of an array where only a part is read or written."""
        opcodes = {one.opcode for one in self._parts(kernel)}
        read = [size for name in kernel.operands for size in self._named[name].sizes]
        if opcodes & {"scatter", "dynamic-update-slice"}:
            return 2 * sum(size for size in read if size not in kernel.sizes)
        if opcodes & {"gather", "dynamic-slice", "slice"} and not opcodes & {"reduce", "dot"}:
            read = [min(size, max(kernel.sizes)) for size in read]
        return sum(read) + sum(kernel.sizes)

    def products_left_to_tf32(self) -> int:
        """How many products were not asked for in full precision."""
        products = [one for one in self._named.values() if one.opcode == "dot" or "__cublas" in one.rest]
        return sum("highest" not in one.rest.lower() for one in products)

    def copies(self, sizes: set[int]) -> int:
        """How many kernels copy or transpose an array of floats that has one of these numbers of elements."""
        moves = [one for kernel in self.kernels() for one in self._parts(kernel)[-1:]]
        moves = [one for one in moves if one.opcode in ("copy", "transpose") and one.result.startswith(("f", "bf"))]
        return sum(_elements(_ARRAY.match(one.result)[2]) in sizes for one in moves)
