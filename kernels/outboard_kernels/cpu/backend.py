"""Runs programs with NumPy. No array is ever written twice, so values can share memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil

from outboard_kernels.backend import Buffer
from outboard_kernels.cpu.kernels import VIEWS, kernel_for
from outboard_kernels.cpu.memory import keep_free_memory, require_host_memory, return_free_memory
from outboard_kernels.program import Program, Spec


class CpuBackend:
    name = "cpu"
    description = f"NumPy {np.__version__}"

    def __init__(self) -> None:
        keep_free_memory()

    def upload(self, array: np.ndarray, replaced: Buffer | None = None) -> Buffer:
        return Buffer(Spec(array.dtype, array.shape), array)

    def download(self, buffer: Buffer) -> np.ndarray:
        return buffer.memory

    def compile(self, program: Program) -> "CpuExecutable":
        return CpuExecutable(program)

    def limit_memory(self, nbytes: int | None) -> int:
        return nbytes or psutil.virtual_memory().total

    def trim(self) -> None:
        return_free_memory()

    def is_usable(self) -> bool:
        return True


class _Step(NamedTuple):
    result: int
    kernel: Callable[..., np.ndarray]
    operands: tuple[int, ...]
    released: list[int]


class CpuExecutable:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._arguments: list[tuple[int, int]] = []
        self._steps: list[_Step] = []
        self.peak_bytes = _peak_bytes(program)
        released = _by_position(program.last_uses())
        for position, instruction in enumerate(program.instructions):
            if instruction.primitive in ("feed", "load"):
                self._arguments.append((position, instruction.param("index")))
            else:
                kernel = kernel_for(instruction)
                self._steps.append(
                    _Step(position, kernel, instruction.operands, released[position])
                )

    def run(
        self,
        arguments: Sequence[Buffer | np.ndarray],
        replaced: Sequence[Buffer | None],
        checkpoint: Callable[[], None],
    ) -> tuple[list[Buffer], list[np.ndarray]]:
        require_host_memory(self.peak_bytes)
        program = self._program
        values: list[Any] = [None] * len(program.instructions)
        for position, index in self._arguments:
            argument = arguments[index]
            values[position] = argument.memory if isinstance(argument, Buffer) else argument
        with np.errstate(all="ignore"):
            for result, kernel, operands, released in self._steps:
                checkpoint()
                values[result] = kernel(*[values[operand] for operand in operands])
                for position in released:
                    values[position] = None
        stores = [Buffer(program.instructions[i].spec, _compact(values[i])) for i in program.stores]
        return stores, [np.asarray(values[i]) for i in program.fetches]


def _compact(value: np.ndarray) -> np.ndarray:
    """A row-major array that keeps no larger one alive."""
    array = np.asarray(value, order="C")
    is_excerpt = isinstance(array.base, np.ndarray) and array.base.nbytes > array.nbytes
    return array.copy() if is_excerpt else array


def _by_position(last_uses: list[int]) -> list[list[int]]:
    released: list[list[int]] = [[] for _ in range(len(last_uses) + 1)]
    for result, position in enumerate(last_uses):
        released[position].append(result)
    return released


def _peak_bytes(program: Program) -> int:
    """The most memory that the program's own arrays take at one time, or somewhat more."""
    instructions = program.instructions
    last_uses = program.last_uses()
    stores = set(program.stores)
    for position in reversed(range(len(instructions))):
        if instructions[position].primitive in VIEWS:  # which keeps its base alive
            base = instructions[position].operands[0]
            last_uses[base] = max(last_uses[base], last_uses[position])

    @functools.cache
    def allocated(position: int) -> int:
        primitive = instructions[position].primitive
        if primitive == "reshape":  # copies only what is not row-major
            copies = instructions[instructions[position].operands[0]].primitive in VIEWS
        else:
            copies = primitive not in ("feed", "load", "constant") and primitive not in VIEWS
        is_stored_view = position in stores and primitive in VIEWS
        return instructions[position].spec.nbytes if copies or is_stored_view else 0

    # A view takes no memory, but one larger than memory would take an age to read.
    peak = max((i.spec.nbytes for i in instructions if i.primitive == "broadcast"), default=0)
    held = 0
    for position, released in enumerate(_by_position(last_uses)[:-1]):
        held += allocated(position)
        peak = max(peak, held)
        held -= sum(map(allocated, released))
    return peak
