"""Liveness analysis: when a program's arrays can be freed or reused, and its peak memory."""

from outboard_kernels.cpu.scratch import WITHOUT_SCRATCH, scratch_bytes
from outboard_kernels.dtypes import HALVES
from outboard_kernels.program import Instruction, Program, Shape

# The results of these primitives may share memory with their first operand.
_VIEWS = frozenset({"reshape", "transpose", "broadcast", "slice", "windows", "guard"})
_ARGUMENTS = frozenset({"feed", "load", "constant"})
# One of several results may be an operand that its kernel has passed through, as a loop may.
_READ_ONLY = _ARGUMENTS | {"result"}
# The results of these are row-major, whatever the layout of their operands.
_ROW_MAJOR = frozenset({"matmul", "gather", "scatter", "argsort"})
# The results of these may have another layout, even if their operands are row-major.
_REARRANGING = frozenset({"transpose", "slice", "windows", "conv", "conv_input_gradient", "result"})


class Lifetimes:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._instructions = program.instructions
        last_uses = program.last_uses()
        self.released: list[list[int]] = [[] for _ in range(len(last_uses) + 1)]  # by position
        for result, position in enumerate(last_uses):
            self.released[position].append(result)
        self.nbytes = [instruction.spec.nbytes for instruction in self._instructions]

        self._bases = list(range(len(last_uses)))  # for each result, the one whose memory it uses
        self._memory_last_uses = last_uses.copy()
        self._is_writable = [i.primitive not in _READ_ONLY for i in self._instructions]
        for position, instruction in enumerate(self._instructions):
            if instruction.primitive in _VIEWS:
                operand = instruction.operands[0]
                self._bases[position] = base = self._bases[operand]
                self._memory_last_uses[base] = max(
                    self._memory_last_uses[base], last_uses[position]
                )
                is_permutation = instruction.primitive in ("reshape", "transpose")
                self._is_writable[position] = is_permutation and self._is_writable[operand]

    def spare_operand(self, position: int) -> int | None:
        """Return a temporary of the result's spec that is last used here, if there is one."""
        instruction = self._instructions[position]
        for operand in instruction.operands:
            dies = self._memory_last_uses[self._bases[operand]] == position
            fits = self._instructions[operand].spec == instruction.spec
            if dies and fits and self._is_writable[operand]:
                return operand
        return None

    def peak_bytes(self) -> int:
        """Return the most memory that the program's arrays and kernels take at one time."""
        instructions, nbytes = self._instructions, self.nbytes
        results = {*self._program.stores, *self._program.fetches}
        row_major = self._row_major()
        freed = [0] * (len(instructions) + 1)  # after each instruction
        peak = held = 0
        for position, instruction in enumerate(instructions):
            primitive, operands, scratch = instruction.primitive, instruction.operands, 0
            is_free = primitive in _VIEWS or primitive in _ARGUMENTS
            if not is_free or position in results or self._is_copy(instruction, row_major):
                held += nbytes[position]
                freed[self._memory_last_uses[self._bases[position]]] += nbytes[position]
            if primitive in ("broadcast", "windows"):
                # A view is counted here so that one larger than memory, and slow to read, is
                # refused.
                peak = max(peak, nbytes[position])
            elif not is_free and (
                primitive not in WITHOUT_SCRATCH or instruction.spec.dtype in HALVES
            ):
                specs = [instructions[operand].spec for operand in operands]
                scratch = scratch_bytes(instruction, specs, all(row_major[i] for i in operands))
                scratch += sum(spec.nbytes for spec in instruction.results)
            if held + scratch > peak:
                peak = held + scratch
            held -= freed[position]
        # At the end, each result that is not row-major is replaced by a copy that is.
        rearranged = (nbytes[i] for i in results if not row_major[i] and self._bases[i] == i)
        return max(peak, held + max(rearranged, default=0))

    def _row_major(self) -> list[bool]:
        """Return which results are sure to be row-major. Most inherit their operands' layout."""
        row_major: list[bool] = []
        in_order: list[bool] = []  # row-major, or a broadcast of such, which sets no layout
        for primitive, operands, _, _, _ in self._instructions:
            is_in_order = primitive not in _REARRANGING
            if primitive not in _ROW_MAJOR:
                for operand in operands:
                    is_in_order &= in_order[operand]
            in_order.append(is_in_order)
            if primitive in _VIEWS:
                is_in_order &= primitive != "broadcast" and row_major[operands[0]]
            row_major.append(is_in_order)
        return row_major

    def _is_copy(self, view: Instruction, row_major: list[bool]) -> bool:
        """Return whether the instruction is a reshape that may have to copy its operand."""
        if view.primitive != "reshape" or row_major[view.operands[0]]:
            return False
        before = self._instructions[view.operands[0]].spec.shape
        return _without_ones(before) != _without_ones(view.spec.shape)


def _without_ones(shape: Shape) -> list[int]:
    return [extent for extent in shape if extent != 1]
