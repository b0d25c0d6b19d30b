"""Plan templates: plans that serve many lengths, since the numbers that depend on them are blanks.

The planner runs with extents in place of a template's blanks. Sizes, strides and constants are
arguments of kernels, so most of what it does with them is arithmetic, which a recording repeats.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from outboard_kernels.cuda import planner
from outboard_kernels.cuda.plan import Plan, Problem
from outboard_kernels.extents import Extent, Recording, Tape, present, replaced
from outboard_kernels.program import Program
from outboard_kernels.templates import Blank


class PlanTemplate(NamedTuple):
    """A plan for all the sizes at which the planner would choose as it did."""

    plan: Plan  # Its extents become blanks on their way out of the worker.
    sizes: tuple[Any, ...]  # of the plan's blanks, as it was planned
    recording: Recording | None  # leads from the sizes of the program's blanks to the plan's
    avoided: tuple[Problem, ...]  # what it would have asked of libraries, but for their refusal


def plan_template(
    program: Program, sizes: Mapping[int, Any], unsupported: Collection[Problem], optimize: bool
) -> PlanTemplate:
    """Plan a program whose blanks have these sizes, by slot. See `planner.plan` for the rest."""
    tape = Tape(list(sizes.values()))
    extents = {slot: tape.length(index) for index, slot in enumerate(sizes)}
    program = replaced(program, Blank, lambda blank: extents[blank.slot]) if sizes else program
    refusals = _Refusals(unsupported)
    plan = planner.plan(program, refusals, optimize)
    return PlanTemplate(plan, tuple(tape.sizes), tape.recording(), tuple(refusals.met))


class _Refusals:
    """The problems that have no engine. Looking one up pins none of its extents."""

    def __init__(self, unsupported: Collection[Problem]) -> None:
        self._unsupported = frozenset(unsupported)
        self.met: dict[Any, None] = {}

    def __contains__(self, problem: object) -> bool:
        if is_refused := replaced(problem, Extent, present) in self._unsupported:
            self.met[problem] = None
        return is_refused
