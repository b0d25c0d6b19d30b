"""Sorts of whole axes, for which ONNX's TopK would need to know an extent."""

from outboard_server.compiler.maths import indexing, sorting
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


@operator("outboard", "ArgSort")
def argsort(x: Value, *, axis: int = -1, descending: bool = False) -> Value:
    """The positions that sort an axis. Ties keep their order, and NaN is above every number."""
    return sorting.argsort(x, axis, descending)


@operator("outboard", "Sort")
def sort(x: Value, *, axis: int = -1, descending: bool = False) -> Value:
    """The elements in the order of ArgSort."""
    return indexing.take_along_axis(x, sorting.argsort(x, axis, descending), axis)
