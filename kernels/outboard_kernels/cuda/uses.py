"""What the rest of a program does with each value, which decides how best to produce it."""

from outboard_kernels.cuda.expressions import EXPRESSIONS
from outboard_kernels.program import Program

VIEWS = frozenset({"reshape", "transpose", "broadcast", "slice", "windows"})
_TAKE_FORMULAS = VIEWS | EXPRESSIONS.keys() | {"reduce", "pad", "concatenate"}


class Uses:
    def __init__(self, program: Program) -> None:
        instructions = program.instructions
        self._results = {*program.stores, *program.fetches}
        self._users: list[set[int]] = [set() for _ in instructions]
        self._in_memory = set(self._results)
        for position in reversed(range(len(instructions))):
            primitive, operands, *_ = instructions[position]
            for operand in operands:
                self._users[operand].add(position)
            is_passed_on = primitive in VIEWS and position in self._in_memory
            if is_passed_on or primitive not in _TAKE_FORMULAS:
                self._in_memory.update(operands)

    def count(self, position: int) -> int:
        return len(self._users[position]) + self.is_result(position)

    def is_result(self, position: int) -> bool:
        return position in self._results

    def need_memory(self, position: int) -> bool:
        """Whether one of them needs the value, or a view of it, in memory."""
        return position in self._in_memory
