"""Runs a program with NumPy. A run overwrites only its temporaries, and the drafts lent to it."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from outboard_kernels.backend import Buffer, Timing
from outboard_kernels.cpu import elementwise, movement, pieces
from outboard_kernels.cpu.calls import Call, make, picker
from outboard_kernels.cpu.drafts import Draft
from outboard_kernels.cpu.kernels import Kernel, kernel_for, takes_out
from outboard_kernels.cpu.lifetimes import Footprint, Lifetimes
from outboard_kernels.cpu.loops import Loop
from outboard_kernels.cpu.memory import require_host_memory
from outboard_kernels.cpu.stopwatch import Stopwatch
from outboard_kernels.program import ARGUMENTS, VIEWS, Instruction, Program

# A result this large overwrites an operand that is no longer needed, whose memory is in the cache.
_REUSED_BYTES = 1 << 14
_INSTRUCTIONS_PER_YIELD_POINT = 1024
_LINEAR = VIEWS | elementwise.PRIMITIVES | {"concatenate"}  # Their result's size bounds their work.


def calls_for(
    instruction: Instruction, positions: Sequence[int], lifetimes: Lifetimes
) -> list[Call]:
    """Return a call for each of these positions, which all do the work of `instruction`."""
    kernel, calls = _kernel(instruction), []
    may_reuse = instruction.spec.nbytes >= _REUSED_BYTES and takes_out(instruction)
    is_short = instruction.primitive in _LINEAR and instruction.spec.nbytes < _REUSED_BYTES
    for position in positions:
        operands, released = lifetimes.instructions[position].operands, lifetimes.released[position]
        if may_reuse and (spare := lifetimes.spare_operand(position)) is not None:
            into = functools.partial(_into, kernel)
            calls.append(Call(position, into, picker((spare, *operands)), released, is_short))
        else:
            calls.append(Call(position, kernel, picker(operands), released, is_short))
    return calls


def _kernel(instruction: Instruction) -> Kernel:
    if instruction.primitive != "loop":
        return kernel_for(instruction)
    body = instruction.param("body")
    lifetimes = Lifetimes(body)
    steps = ((k, i) for k, i in enumerate(body.instructions) if i.primitive not in ARGUMENTS)
    return Loop(instruction, [call for k, i in steps for call in calls_for(i, [k], lifetimes)])


class CpuExecutable:
    pauses = False

    def __init__(self, program: Program, yield_point: Callable[[], None] = lambda: None) -> None:
        self._program = program
        self._arguments: list[tuple[int, int]] = []
        self._calls: list[Call] = []
        self._in_place = program.chains()
        lifetimes = Lifetimes(program)
        footprint = Footprint(program, lifetimes)
        self.peak_bytes = footprint.peak_bytes(footprint.all_needs(program))
        for position, instruction in enumerate(program.instructions):
            if position % _INSTRUCTIONS_PER_YIELD_POINT == 0:
                yield_point()
            if instruction.primitive in ARGUMENTS:
                self._arguments.append((position, instruction.param("index")))
            else:
                self._calls += calls_for(instruction, [position], lifetimes)

    def resized(
        self, program: Program, calls: Mapping[int, Call], peak_bytes: int
    ) -> "CpuExecutable":
        """Return a copy for the same program at other sizes, with new calls at some positions."""
        other = copy.copy(self)
        other._program, other.peak_bytes = program, peak_bytes
        other._calls = [calls.get(call.result, call) for call in self._calls]
        return other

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
            watch = Stopwatch(timings)
            calls = watch.calls(program, calls)
            compact, yield_point = watch.copy_out(_compact), watch.pausing(yield_point)
        token = pieces.current_yield_point.set(yield_point)
        try:
            for number, chain in self._in_place.items():
                if isinstance(draft := replaced[number], Draft):
                    draft.undo_log.append(functools.partial(self._put_back, values, chain))
                else:
                    require_host_memory(self.peak_bytes + values[chain[0]].nbytes)
                    values[chain[0]] = pieces.copied(values[chain[0]])
            with np.errstate(all="ignore"):
                make(calls, values, yield_point)
            for position in (*program.stores, *program.fetches):
                values[position] = compact(values[position])
        finally:
            pieces.current_yield_point.reset(token)
        stores = [Buffer(program.instructions[i].spec, values[i]) for i in program.stores]
        return stores, [np.asarray(values[i]) for i in program.fetches]

    def _put_back(self, values: list[Any], chain: list[int], array: np.ndarray) -> None:
        """Undo on `array` each write of a chain that the run with these values may have begun."""
        for position in reversed(chain):
            write = self._program.instructions[position]
            if write.primitive == "scatter_in_place":
                old, indices = values[write.operands[3]], values[write.operands[1]]
                if old is not None:
                    target, axis = array.reshape(write.spec.shape), write.param("axis")
                    movement.scatter_into(target, indices, old, axis=axis, operation="set")


def _into(kernel: Callable[..., np.ndarray], out: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    return kernel(*operands, out=out)


def _compact(value: np.ndarray) -> np.ndarray:
    """Return the value as a row-major array that keeps no larger array alive."""
    array = np.asarray(value)
    is_excerpt = isinstance(array.base, np.ndarray) and array.base.nbytes > array.nbytes
    return array if array.flags.c_contiguous and not is_excerpt else pieces.copied(array)
