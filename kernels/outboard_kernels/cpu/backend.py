"""Runs programs with NumPy. A run overwrites only its own temporaries, never an argument."""

import copy
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from outboard_kernels.backend import Buffer, Requester, Timing
from outboard_kernels.cpu import pieces
from outboard_kernels.cpu.kernels import Kernel, kernel_for, takes_out
from outboard_kernels.cpu.lifetimes import Footprint, Lifetimes
from outboard_kernels.cpu.memory import (
    keep_free_memory,
    require_host_memory,
    return_free_memory,
    total_bytes,
)
from outboard_kernels.cpu.stopwatch import Stopwatch
from outboard_kernels.program import Program, Shape, Spec
from outboard_kernels.templates import Sizes, Template

# A result this large overwrites an operand that is no longer needed, whose memory is in the cache.
_REUSED_BYTES = 1 << 14
_INSTRUCTIONS_PER_YIELD_POINT = 1024
_ARGUMENTS = ("feed", "load")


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

    def compiler_for(self, template: Template) -> "CpuTemplateCompiler":
        return CpuTemplateCompiler(template)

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
        footprint = Footprint(program, lifetimes)
        self.peak_bytes = footprint.peak_bytes(footprint.all_needs(program))
        for position, instruction in enumerate(program.instructions):
            if position % _INSTRUCTIONS_PER_YIELD_POINT == 0:
                yield_point()
            if instruction.primitive in _ARGUMENTS:
                self._arguments.append((position, instruction.param("index")))
                continue
            kernel, operands = kernel_for(instruction), instruction.operands
            may_reuse = instruction.spec.nbytes >= _REUSED_BYTES and takes_out(instruction)
            if may_reuse and (spare := lifetimes.spare_operand(position)) is not None:
                kernel, operands = functools.partial(_into, kernel), (spare, *operands)
            self._calls.append(_Call(position, kernel, operands, lifetimes.released[position]))

    def resized(
        self, program: Program, kernels: Mapping[int, Kernel], peak_bytes: int
    ) -> "CpuExecutable":
        """Return a copy for the same program at other sizes, with new kernels at some positions."""
        other = copy.copy(self)
        other._program, other.peak_bytes, other._calls = program, peak_bytes, self._calls.copy()
        for index, (result, _, operands, released) in enumerate(self._calls):
            if kernel := kernels.get(result):
                if len(operands) > len(program.instructions[result].operands):
                    kernel = functools.partial(_into, kernel)
                other._calls[index] = _Call(result, kernel, operands, released)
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


class CpuTemplateCompiler:
    """Compiles a template's first program in full, and for later ones only what sizes change."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._first: _Analysis | None = None

    def __call__(self, program: Program, sizes: Sizes, requester: Requester) -> CpuExecutable:
        if self._first is None:
            with requester.waiting():
                self._first = self._analyze(program, requester.yield_point)
        executable, footprint, needs, groups = self._first
        needs = needs.copy()
        kernels: dict[int, Kernel] = {}
        for positions in groups:
            requester.yield_point()
            needs[positions] = footprint.needs(program, positions[0])
            if (instruction := program.instructions[positions[0]]).primitive not in _ARGUMENTS:
                kernels |= dict.fromkeys(positions, kernel_for(instruction))
        return executable.resized(program, kernels, footprint.peak_bytes(needs))

    def _analyze(self, program: Program, yield_point: Callable[[], None]) -> "_Analysis":
        footprint = Footprint(program, Lifetimes(program))
        instructions = self._template.program.instructions
        varying = {position for form in self._template.forms for position in form.positions}
        groups: dict[Hashable, list[int]] = {}
        for position, (primitive, operands, params, spec, origin) in enumerate(instructions):
            if not varying.isdisjoint((position, *operands)):
                layouts = tuple((instructions[k].spec, footprint.row_major[k]) for k in operands)
                work = (
                    primitive,
                    layouts,
                    () if primitive in _ARGUMENTS else params,
                    spec,
                    origin if primitive == "guard" else "",  # Only a guard's kernel reports it.
                )
                groups.setdefault(work, []).append(position)
        executable = CpuExecutable(program, yield_point)
        return _Analysis(executable, footprint, footprint.all_needs(program), [*groups.values()])


class _Analysis(NamedTuple):
    executable: CpuExecutable
    footprint: Footprint
    needs: np.ndarray
    groups: list[list[int]]  # The instructions of a group do the same work, which sizes change.


def _into(kernel: Callable[..., np.ndarray], out: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    return kernel(*operands, out=out)


def _compact(value: np.ndarray) -> np.ndarray:
    """Return the value as a row-major array that keeps no larger array alive."""
    array = np.asarray(value)
    is_excerpt = isinstance(array.base, np.ndarray) and array.base.nbytes > array.nbytes
    return array if array.flags.c_contiguous and not is_excerpt else pieces.copied(array)
