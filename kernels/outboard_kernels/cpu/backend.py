"""Runs programs with NumPy. A run overwrites only its own temporaries, never an argument."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from outboard_kernels.backend import Buffer, Requester, Timing
from outboard_kernels.cpu import pieces
from outboard_kernels.cpu.kernels import kernel_for, takes_out
from outboard_kernels.cpu.lifetimes import Lifetimes
from outboard_kernels.cpu.memory import (
    keep_free_memory,
    require_host_memory,
    return_free_memory,
    total_bytes,
)
from outboard_kernels.cpu.stopwatch import Stopwatch
from outboard_kernels.program import Program, Shape, Spec

# A result this large overwrites an operand that is no longer needed, whose memory is in the cache.
_REUSED_BYTES = 1 << 14
_INSTRUCTIONS_PER_YIELD_POINT = 1024


class CpuBackend:
    name = "cpu"
    has_own_memory = False
    description = f"NumPy {np.__version__}"

    def __init__(self) -> None:
        keep_free_memory()
        self.on_fatal_error: Callable[[Exception], None] = lambda error: None

    def empty_feed(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return np.empty(shape, dtype)

    def upload(self, array: np.ndarray, replaced: Buffer | None = None) -> Buffer:
        return Buffer(Spec(array.dtype, array.shape), array)

    def download(self, buffer: Buffer) -> np.ndarray:
        return buffer.memory

    def compile(self, program: Program, requester: Requester) -> "CpuExecutable":
        with requester.waiting():
            return CpuExecutable(program, requester.yield_point)

    def limit_memory(self, nbytes: int | None) -> int:
        return nbytes or total_bytes()

    def trim(self) -> None:
        return_free_memory()


class _Call(NamedTuple):
    result: int  # like the others, a position in the program
    kernel: Callable[..., np.ndarray]
    operands: tuple[int, ...]
    released: list[int]  # the values that can be freed after it


class CpuExecutable:
    def __init__(self, program: Program, yield_point: Callable[[], None] = lambda: None) -> None:
        self._program = program
        self._arguments: list[tuple[int, int]] = []
        self._calls: list[_Call] = []
        lifetimes = Lifetimes(program)
        self.peak_bytes = lifetimes.peak_bytes()
        for position, instruction in enumerate(program.instructions):
            if position % _INSTRUCTIONS_PER_YIELD_POINT == 0:
                yield_point()
            if instruction.primitive in ("feed", "load"):
                self._arguments.append((position, instruction.param("index")))
                continue
            kernel, operands = kernel_for(instruction), instruction.operands
            may_reuse = lifetimes.nbytes[position] >= _REUSED_BYTES and takes_out(instruction)
            if may_reuse and (spare := lifetimes.spare_operand(position)) is not None:
                kernel, operands = functools.partial(_into, kernel), (spare, *operands)
            self._calls.append(_Call(position, kernel, operands, lifetimes.released[position]))

    def take_constants(self) -> None:
        """Return None, since NumPy reads the constants straight from the program."""

    def run(
        self,
        arguments: Sequence[Buffer | np.ndarray],
        replaced: Sequence[Buffer | None],
        yield_point: Callable[[], None],
        timings: list[Timing] | None = None,
    ) -> tuple[list[Buffer], list[np.ndarray]]:
        require_host_memory(self.peak_bytes)
        program = self._program
        values: list[Any] = [None] * len(program.instructions)
        for position, index in self._arguments:
            argument = arguments[index]
            values[position] = argument.memory if isinstance(argument, Buffer) else argument
        calls, compact = self._calls, _compact
        if timings is not None:
            watch = Stopwatch(program, timings)
            calls = [call._replace(kernel=watch.kernel(call.result, call.kernel)) for call in calls]
            compact, yield_point = watch.copy_out(_compact), watch.pausing(yield_point)
        token = pieces.current_yield_point.set(yield_point)
        try:
            with np.errstate(all="ignore"):
                for result, kernel, operands, released in calls:
                    yield_point()
                    values[result] = kernel(*[values[operand] for operand in operands])
                    for position in released:
                        values[position] = None
            for position in (*program.stores, *program.fetches):
                values[position] = compact(values[position])
        finally:
            pieces.current_yield_point.reset(token)
        stores = [Buffer(program.instructions[i].spec, values[i]) for i in program.stores]
        return stores, [np.asarray(values[i]) for i in program.fetches]


def _into(kernel: Callable[..., np.ndarray], out: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    return kernel(*operands, out=out)


def _compact(value: np.ndarray) -> np.ndarray:
    """Return the value as a row-major array that keeps no larger array alive."""
    array = np.asarray(value)
    is_excerpt = isinstance(array.base, np.ndarray) and array.base.nbytes > array.nbytes
    return array if array.flags.c_contiguous and not is_excerpt else pieces.copied(array)
