"""Use analysis: how many users each value of a program has, and whether one needs it in memory."""

from outboard_kernels.cuda.c_syntax import C_TEMPLATES
from outboard_kernels.program import VIEWS, Program

_TAKE_EXPRESSIONS = VIEWS | C_TEMPLATES.keys() | {"reduce", "pad", "concatenate", "clone"}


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
            if is_passed_on or primitive not in _TAKE_EXPRESSIONS:
                self._in_memory.update(operands)

    def count(self, position: int) -> int:
        return len(self._users[position]) + self.is_result(position)

    def is_result(self, position: int) -> bool:
        return position in self._results

    def need_memory(self, position: int) -> bool:
        """Return whether any user needs the value, or a view of it, in memory."""
        return position in self._in_memory
