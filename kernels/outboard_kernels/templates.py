"""Templates: programs that serve many lengths, since the numbers that depend on them are blanks."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from outboard_kernels.extents import Extent, holds, replaced
from outboard_kernels.program import Instruction, Program, Spec

Sizes = Sequence[Any]  # a number for each blank, by its slot


@dataclass(frozen=True, slots=True)
class Blank:
    """Stands where an extent did, for the number in that extent's slot."""

    slot: int


def filled(tree: Any, sizes: Sizes) -> Any:
    """Return nested tuples with a number in place of each blank."""
    return replaced(tree, Blank, lambda blank: sizes[blank.slot])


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
            params, spec = filled(form[:2], sizes)
            for position in form.positions:
                primitive, operands, _, _, origin = instructions[position]
                instructions[position] = Instruction(primitive, operands, params, spec, origin)
        return self.program._replace(instructions=tuple(instructions))


class Filler:
    """Does what `filled` does, for a large tree that is filled often: it visits only the blanks."""

    def __init__(self, tree: tuple[Any, ...], slots: int) -> None:
        """The sizes will have this many slots."""
        self._tree = tree
        self._slots = slots
        # The distinct tuples that have blanks, the innermost first. Each says which of its parts
        # to take from which slot, and is itself given the next slot after those of the sizes.
        self._branches: list[tuple[Any, list[tuple[int, int]]]] = []
        self._visit(tree, {})

    def __call__(self, sizes: Sizes) -> Any:
        values = list(sizes)
        for branch, holes in self._branches:
            parts = list(branch)
            for index, slot in holes:
                parts[index] = values[slot]
            values.append(tuple.__new__(type(branch), parts))
        return values[-1] if self._branches else self._tree

    def _visit(self, tree: Any, seen: dict[Hashable, int]) -> int | None:
        """Return the slot that will hold the tree once it is filled, or None if it has no blank."""
        if not isinstance(tree, tuple):
            return tree.slot if type(tree) is Blank else None
        slots = [self._visit(part, seen) for part in tree]
        if not (holes := [(index, slot) for index, slot in enumerate(slots) if slot is not None]):
            return None
        # A part may not be hashable, so apart from ints only the same object counts as equal.
        fixed = (part for part, slot in zip(tree, slots, strict=True) if slot is None)
        key = type(tree), *holes, *(part if type(part) is int else (id(part),) for part in fixed)
        if key not in seen:
            seen[key] = self._slots + len(self._branches)
            self._branches.append((tree, holes))
        return seen[key]
