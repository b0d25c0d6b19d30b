"""Statements and calls, which the builder emits, and the kernels into which fusion groups them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from outboard_kernels.cuda.expressions import Apply, Expr, inputs_of
from outboard_kernels.cuda.plan import Command, Region
from outboard_kernels.cuda.views import View
from outboard_kernels.program import Shape


class Reduction(NamedTuple):
    operation: str
    axes: Shape
    splits: int  # the thread blocks that share a result; each writes a partial result


@dataclass(eq=False, slots=True)
class Statement:
    """The assignment `target = expr`, or `target = reduce(expr)`.

    The target has the expression's shape, with no axis of extent 1. For a reduction, its stride
    along the reduced axes is 0.
    """

    expr: Expr
    target: View
    positions: frozenset[int]  # of the instructions that it computes
    reduction: Reduction | None = None
    overwrites: Region | None = None  # the argument that its target may share memory with

    @property
    def reads(self) -> list[Region]:
        return [view.region for view in inputs_of(self.expr)]

    @property
    def writes(self) -> Region:
        return self.target.region

    @property
    def outputs(self) -> tuple[Region, ...]:
        return (self.writes,)

    @property
    def is_guard(self) -> bool:
        return isinstance(self.expr, Apply) and self.expr.reports_to is not None

    @property
    def is_commit(self) -> bool:
        return self.writes.space == "store"


@dataclass(eq=False, slots=True)
class OpaqueCall:
    """A command that fuses with nothing: a library call, or one of our fixed kernels."""

    command: Command
    outputs: tuple[Region, ...]
    positions: frozenset[int]

    @property
    def reads(self) -> list[Region]:
        return [pointer.region for pointer in self.command.pointers]


Work = Statement | OpaqueCall


@dataclass(eq=False, slots=True)
class Fused:
    """The statements of one fused kernel, in order.

    Each has the kernel's shape or, if the kernel reduces, the shape of the reduction's results.
    """

    shape: Shape
    reduction: Reduction | None  # any of its reductions; they differ only in their operation
    stmts: list[Statement]
    stored: set[Statement] = field(default_factory=set)  # those whose results are needed outside it

    def is_per_result(self, stmt: Statement) -> bool:
        return stmt.target.shape != self.shape

    def spread(self, view: View) -> View:
        """Return a view of any of the statements, broadcast to the kernel's shape."""
        if view.shape == self.shape:
            return view
        assert self.reduction
        axes, kept = self.reduction.axes, iter(view.strides)
        strides = tuple([0 if axis in axes else next(kept) for axis in range(len(self.shape))])
        return View(view.region, view.dtype, self.shape, strides, view.offset, view.source)
