"""Tasks: the formulas that must be computed, and where each result goes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from outboard_kernels.cuda.formulas import Formula, Term, inputs_of
from outboard_kernels.cuda.plan import Region, Step
from outboard_kernels.cuda.views import View
from outboard_kernels.program import Shape


class Reduction(NamedTuple):
    operation: str
    axes: Shape
    splits: int  # blocks that share one result, and leave their parts of it side by side


@dataclass(eq=False, slots=True)
class Task:
    """Write a formula's elements, or its reduction, to a view.

    The view has the formula's shape, with no axis of extent 1; a reduction's does not move along
    the reduced axes.
    """

    formula: Formula
    target: View
    positions: frozenset[int]  # of the instructions that it computes
    reduction: Reduction | None = None
    overwrites: Region | None = None  # the argument that its target may share memory with

    @property
    def reads(self) -> list[Region]:
        return [view.region for view in inputs_of(self.formula)]

    @property
    def writes(self) -> Region:
        return self.target.region

    @property
    def is_guard(self) -> bool:
        return isinstance(self.formula, Term) and self.formula.reports_to is not None

    @property
    def is_commit(self) -> bool:
        return self.writes.space == "store"


@dataclass(eq=False, slots=True)
class Call:
    """A step that fuses with nothing: a library's, or one of our fixed kernels."""

    step: Step
    writes: Region
    positions: frozenset[int]

    @property
    def reads(self) -> list[Region]:
        return [pointer.region for pointer in self.step.pointers]


Work = Task | Call


@dataclass(eq=False, slots=True)
class Fused:
    """The tasks of one kernel, in order.

    Each has the kernel's shape or, if the kernel reduces, the shape of the reduction's results.
    """

    shape: Shape
    reduction: Reduction | None  # any of its reductions; they differ only in their operation
    tasks: list[Task]
    stored: set[Task] = field(default_factory=set)  # those whose results are needed outside it

    def is_per_result(self, task: Task) -> bool:
        return task.target.shape != self.shape

    def spread(self, view: View) -> View:
        """A view of any of its tasks, in the kernel's shape."""
        if view.shape == self.shape:
            return view
        assert self.reduction
        axes, kept = self.reduction.axes, iter(view.strides)
        strides = tuple([0 if axis in axes else next(kept) for axis in range(len(self.shape))])
        return View(view.region, view.dtype, self.shape, strides, view.offset, view.source)
