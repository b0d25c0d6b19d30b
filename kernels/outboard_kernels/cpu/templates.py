"""Compiles a template's first program in full, and for later ones only what their sizes change."""

from collections.abc import Callable, Hashable

from outboard_kernels.backend import Requester
from outboard_kernels.cpu.calls import Call
from outboard_kernels.cpu.executable import CpuExecutable, calls_for
from outboard_kernels.cpu.lifetimes import Footprint, Lifetimes
from outboard_kernels.program import ARGUMENTS, Program
from outboard_kernels.templates import Sizes, Template


class CpuTemplateCompiler:
    nbytes = 0

    def __init__(self, template: Template) -> None:
        self._template = template
        self._first: _First | None = None

    def __call__(self, program: Program, sizes: Sizes, requester: Requester) -> CpuExecutable:
        if self._first is None:
            with requester.waiting():
                self._first = _First(self._template, program, requester.yield_point)
        return self._first.resized(program, requester.yield_point)


class _First:
    """The first program's executable, with the analyses that hold for any sizes."""

    def __init__(
        self, template: Template, program: Program, yield_point: Callable[[], None]
    ) -> None:
        self._executable = CpuExecutable(program, yield_point)
        self._lifetimes = Lifetimes(program)
        self._footprint = Footprint(program, self._lifetimes)
        self._needs = self._footprint.all_needs(program)
        self._groups = _groups(template, self._footprint.suits_blas)

    def resized(self, program: Program, yield_point: Callable[[], None]) -> CpuExecutable:
        needs = self._needs.copy()
        calls: list[Call] = []
        for positions in self._groups:
            yield_point()
            needs[positions] = self._footprint.needs(program, positions[0])
            if (instruction := program.instructions[positions[0]]).primitive not in ARGUMENTS:
                calls += calls_for(instruction, positions, self._lifetimes)
        by_position = {call.result: call for call in calls}
        return self._executable.resized(program, by_position, self._footprint.peak_bytes(needs))


def _groups(template: Template, suits_blas: list[bool]) -> list[list[int]]:
    """Return the instructions whose work depends on sizes, in groups that do the same work."""
    instructions = template.program.instructions
    varying = {position for form in template.forms for position in form.positions}
    groups: dict[Hashable, list[int]] = {}
    for position, (primitive, operands, params, spec, origin) in enumerate(instructions):
        if not varying.isdisjoint((position, *operands)):
            work = (
                primitive,
                tuple((instructions[operand].spec, suits_blas[operand]) for operand in operands),
                () if primitive in ARGUMENTS else params,
                spec,
                origin if primitive == "guard" else "",  # Only a guard's kernel reports its origin.
            )
            groups.setdefault(work, []).append(position)
    return list(groups.values())
