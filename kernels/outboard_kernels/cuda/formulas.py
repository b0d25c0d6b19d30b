"""Formulas: elementwise arithmetic on views of one shape, which no kernel has computed yet."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from outboard_kernels.cuda.plan import Pointer
from outboard_kernels.cuda.views import View
from outboard_kernels.program import Shape, Spec


class Term:
    """An elementwise primitive, applied to other formulas."""

    __slots__ = ("dtype", "inputs", "operands", "position", "positions", "primitive", "reports_to")

    def __init__(
        self,
        primitive: str,
        operands: tuple["Formula", ...],
        dtype: np.dtype,
        position: int,
        reports_to: tuple[Pointer, int] | None = None,  # a guard's status, and its number there
    ) -> None:
        self.primitive = primitive
        self.operands = operands
        self.dtype = dtype
        self.position = position  # of its instruction
        self.reports_to = reports_to
        self.inputs: tuple[View, ...] = tuple({v: 0 for x in operands for v in inputs_of(x)})
        self.positions: frozenset[int] = frozenset([position]).union(*map(positions_of, operands))

    @property
    def shape(self) -> Shape:
        return self.inputs[0].shape

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)


Formula: TypeAlias = Term | View


def inputs_of(formula: Formula) -> tuple[View, ...]:
    return formula.inputs if isinstance(formula, Term) else (formula,)


def positions_of(formula: Formula) -> frozenset[int]:
    """Of the instructions that it stands for."""
    return formula.positions if isinstance(formula, Term) else frozenset()


def rearranged(formula: Formula, rearrange: Callable[[View], View]) -> Formula:
    """Rearranging a formula's inputs rearranges its result."""
    if isinstance(formula, View):
        return rearrange(formula)
    done: dict[Formula, Formula] = {view: rearrange(view) for view in formula.inputs}

    def visit(term: Formula) -> Formula:
        if term not in done:
            assert isinstance(term, Term)
            operands = tuple(map(visit, term.operands))
            done[term] = Term(term.primitive, operands, term.dtype, term.position, term.reports_to)
        return done[term]

    return visit(formula)


def reshaped(formula: Formula, shape: Shape) -> Formula | None:
    """None unless strides can describe every input in the new shape."""
    views = {view: new for view in inputs_of(formula) if (new := view.reshape(shape))}
    return rearranged(formula, views.__getitem__) if len(views) == len(inputs_of(formula)) else None


def heaviest(views: Iterable[View]) -> View:
    """The view whose order a kernel should walk in, and its results keep."""
    return max(views, key=lambda view: view.traffic // view.dtype.itemsize)
