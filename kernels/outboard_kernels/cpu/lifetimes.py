"""Liveness analysis: when a program's arrays can be freed or reused, and its peak memory."""

from collections.abc import Sequence

import numpy as np

from outboard_kernels.cpu.scratch import WITHOUT_SCRATCH, scratch_bytes
from outboard_kernels.cpu.small_loops import small_loop_bytes
from outboard_kernels.dtypes import HALVES
from outboard_kernels.program import ALIASING, ARGUMENTS, Instruction, Program, Shape

_GIVEN = ARGUMENTS | {"constant"}
_FREE = ALIASING | _GIVEN
_REPEATING = frozenset({"broadcast", "windows"})
# One of several results may be an operand that its kernel has passed through, as a loop may.
_READ_ONLY = _GIVEN | {"result"}
# The results of these are row-major, whatever the layout of their operands.
_ROW_MAJOR = frozenset({"matmul", "gather", "scatter", "scatter_in_place", "clone", "argsort"})
# The results of these may have another layout, even if their operands are row-major.
_REARRANGING = frozenset({"transpose", "slice", "windows", "conv", "conv_input_gradient", "result"})


class Lifetimes:
    def __init__(self, program: Program) -> None:
        self.instructions = program.instructions
        last_uses = program.last_uses()
        self.released: list[list[int]] = [[] for _ in range(len(last_uses) + 1)]  # by position
        for result, position in enumerate(last_uses):
            self.released[position].append(result)

        self.bases = list(range(len(last_uses)))  # for each result, the one whose memory it uses
        self.memory_last_uses = last_uses.copy()
        self._is_writable = [i.primitive not in _READ_ONLY for i in self.instructions]
        for position, instruction in enumerate(self.instructions):
            if instruction.primitive in ALIASING:
                operand = instruction.operands[0]
                self.bases[position] = base = self.bases[operand]
                self.memory_last_uses[base] = max(self.memory_last_uses[base], last_uses[position])
                is_permutation = instruction.primitive in ("reshape", "transpose")
                self._is_writable[position] = is_permutation and self._is_writable[operand]

    def spare_operand(self, position: int) -> int | None:
        """Return a temporary of the result's spec that is last used here, if there is one."""
        instruction = self.instructions[position]
        for operand in instruction.operands:
            dies = self.memory_last_uses[self.bases[operand]] == position
            fits = self.instructions[operand].spec == instruction.spec
            if dies and fits and self._is_writable[operand]:
                return operand
        return None


class Footprint:
    """Works out the most memory that a program's arrays and kernels take at one time.

    What is alive when does not depend on sizes, so one footprint serves all lengths of a template.
    """

    def __init__(self, program: Program, lifetimes: Lifetimes) -> None:
        instructions, in_place = program.instructions, program.chains()
        stored = (store for number, store in enumerate(program.stores) if number not in in_place)
        results = {*stored, *program.fetches}
        row_major = _row_major(instructions)
        self.suits_blas = _suit_blas(instructions, row_major)
        self._is_held = np.array([
            i.primitive not in _FREE or k in results or _is_copy(i, instructions, row_major)
            for k, i in enumerate(instructions)
        ])  # fmt: skip
        self._freed_after = np.array([lifetimes.memory_last_uses[k] for k in lifetimes.bases], int)
        # Such a view is counted, so that one larger than memory, and slow to read, is refused.
        self._repeats = [k for k, i in enumerate(instructions) if i.primitive in _REPEATING]
        # At the end, each result that is not row-major is replaced by a copy that is.
        self._rearranged = [k for k in results if not row_major[k] and lifetimes.bases[k] == k]

    def needs(self, program: Program, position: int) -> tuple[int, int]:
        """Return the bytes of an instruction's result, and those that its kernel takes besides."""
        instruction = program.instructions[position]
        primitive, operands, _, spec, _ = instruction
        if primitive in _FREE or (primitive in WITHOUT_SCRATCH and spec.dtype not in HALVES):
            return spec.nbytes, 0
        if primitive == "loop":
            body = instruction.param("body")
            footprint = Footprint(body, Lifetimes(body))
            results = sum(result.nbytes for result in instruction.results)
            peak = footprint.peak_bytes(footprint.all_needs(body))
            return spec.nbytes, results + peak + (small_loop_bytes(instruction) or 0)
        specs = [program.instructions[operand].spec for operand in operands]
        scratch = scratch_bytes(instruction, specs, [self.suits_blas[k] for k in operands])
        return spec.nbytes, scratch + sum(result.nbytes for result in instruction.results)

    def all_needs(self, program: Program) -> np.ndarray:
        """Return the needs of each instruction as a row, in floats, whose sums cannot overflow."""
        needs = [self.needs(program, position) for position in range(len(program.instructions))]
        return np.array(needs, float).reshape(-1, 2)

    def peak_bytes(self, needs: np.ndarray) -> int:
        nbytes, scratch = needs.T
        taken = nbytes * self._is_held
        freed = np.bincount(self._freed_after, taken, len(taken) + 1)
        during = np.cumsum(taken - freed[:-1]) + freed[:-1] + scratch
        at_end = freed[-1] + nbytes[self._rearranged].max(initial=0)
        return int(max(during.max(initial=0), nbytes[self._repeats].max(initial=0), at_end))


def _row_major(instructions: Sequence[Instruction]) -> list[bool]:
    """Return which results are sure to be row-major. Most inherit their operands' layout."""
    row_major: list[bool] = []
    in_order: list[bool] = []  # row-major, or a broadcast of such, which sets no layout
    for primitive, operands, _, _, _ in instructions:
        is_in_order = primitive not in _REARRANGING
        if primitive not in _ROW_MAJOR:
            for operand in operands:
                is_in_order &= in_order[operand]
        in_order.append(is_in_order)
        if primitive in ALIASING:
            is_in_order &= primitive != "broadcast" and row_major[operands[0]]
        row_major.append(is_in_order)
    return row_major


def _suit_blas(instructions: Sequence[Instruction], row_major: list[bool]) -> list[bool]:
    """Return which results are sure to have contiguous rows or columns, as a cache's slice has."""
    inner: list[int | None] = []  # each result's contiguous axis, counted from the end
    for position, (primitive, operands, params, spec, _) in enumerate(instructions):
        axis = inner[operands[0]] if primitive in ALIASING else None
        if row_major[position]:
            axis = -1
        elif axis is not None and spec.shape:
            before, settings = instructions[operands[0]].spec.shape, dict(params)
            if primitive == "transpose":
                axis = settings["axes"].index(axis % len(before)) - len(before)
            elif primitive == "slice":
                axis = axis if min(settings["steps"]) > 0 and settings["steps"][axis] == 1 else None
            elif primitive == "windows" or before[-2:] != spec.shape[-2:] or axis < -2:
                axis = None
        inner.append(axis if spec.shape else None)
    return [axis in (-1, -2) for axis in inner]


def _is_copy(view: Instruction, instructions: Sequence[Instruction], row_major: list[bool]) -> bool:
    """Return whether the instruction is a reshape that may have to copy its operand."""
    if view.primitive != "reshape" or row_major[view.operands[0]]:
        return False
    before = instructions[view.operands[0]].spec.shape
    return _without_ones(before) != _without_ones(view.spec.shape)


def _without_ones(shape: Shape) -> list[int]:
    return [extent for extent in shape if extent != 1]
