"""Expressions: trees of elementwise primitives whose leaves are views of one shape.

An expression is lazy. It costs no kernel and no memory until a statement writes it to a view.
"""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from outboard_kernels.cuda.plan import Pointer
from outboard_kernels.cuda.views import View
from outboard_kernels.program import Shape, Spec


class Apply:
    """An elementwise primitive, applied to other expressions."""

    __slots__ = ("dtype", "inputs", "operands", "position", "positions", "primitive", "reports_to")

    def __init__(
        self,
        primitive: str,
        operands: tuple["Expr", ...],
        dtype: np.dtype,
        position: int,
        reports_to: tuple[Pointer, int] | None = None,  # for a guard: the status, and its number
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


Expr: TypeAlias = Apply | View


def inputs_of(expr: Expr) -> tuple[View, ...]:
    return expr.inputs if isinstance(expr, Apply) else (expr,)


def positions_of(expr: Expr) -> frozenset[int]:
    """Return the positions of the instructions that the expression computes."""
    return expr.positions if isinstance(expr, Apply) else frozenset()


def rearranged(expr: Expr, rearrange: Callable[[View], View]) -> Expr:
    """Transpose, slice or broadcast an expression, by doing so to each of its leaves."""
    if isinstance(expr, View):
        return rearrange(expr)
    done: dict[Expr, Expr] = {view: rearrange(view) for view in expr.inputs}

    def visit(node: Expr) -> Expr:
        if node not in done:
            assert isinstance(node, Apply)
            operands = tuple(map(visit, node.operands))
            done[node] = Apply(node.primitive, operands, node.dtype, node.position, node.reports_to)
        return done[node]

    return visit(expr)


def reshaped(expr: Expr, shape: Shape) -> Expr | None:
    """Return the expression in another shape, or None if a leaf would have to be copied."""
    views = {view: new for view in inputs_of(expr) if (new := view.reshape(shape))}
    return rearranged(expr, views.__getitem__) if len(views) == len(inputs_of(expr)) else None


def largest(views: Iterable[View]) -> View:
    """Return the view with the most elements to read. A kernel follows its order of axes."""
    return max(views, key=lambda view: view.traffic // view.dtype.itemsize)
