"""Templates: programs that serve many lengths, since the numbers that depend on them are blanks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from outboard_kernels.extents import Extent, holds, replaced
from outboard_kernels.program import Instruction, Program, Spec

Sizes = Sequence[Any]  # a number for each blank, by its slot


@dataclass(frozen=True, slots=True)
class Blank:
    """Stands where an extent did, for the number in that extent's slot."""

    slot: int


class Form(NamedTuple):
    """Parameters and a spec with blanks in them, and the instructions that have just these."""

    params: tuple[tuple[str, Any], ...]
    spec: Spec
    positions: tuple[int, ...]


class Template(NamedTuple):
    program: Program  # with blanks
    forms: tuple[Form, ...]  # They are few, since the layers of a network share theirs.

    @classmethod
    def of(cls, program: Program) -> "Template":
        """Make a template of a program that has extents in it."""
        instructions = list(program.instructions)
        positions: dict[Any, list[int]] = {}
        for position, instruction in enumerate(instructions):
            if holds(form := (instruction.params, instruction.spec), Extent):
                params, spec = form = replaced(form, Extent, lambda extent: Blank(extent.slot))
                instructions[position] = instruction._replace(params=params, spec=spec)
                positions.setdefault(form, []).append(position)
        forms = tuple(Form(params, spec, tuple(at)) for (params, spec), at in positions.items())
        return cls(program._replace(instructions=tuple(instructions)), forms)

    def filled(self, sizes: Sizes) -> Program:
        instructions = list(self.program.instructions)
        for form in self.forms:
            params, spec = replaced(form[:2], Blank, lambda blank: sizes[blank.slot])
            for position in form.positions:
                primitive, operands, _, _, origin = instructions[position]
                instructions[position] = Instruction(primitive, operands, params, spec, origin)
        return self.program._replace(instructions=tuple(instructions))
