"""Operators that order elements. NaN counts as above every number."""

from outboard_server.compiler.maths import sorting
from outboard_server.compiler.operators.arguments import read_int
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


@operator("onnx", "TopK")
def top_k(
    x: Value, k: Value, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    """The `k` largest or smallest elements and their positions, always in order and stable."""
    return sorting.top_k(x, read_int(k, "k"), axis, largest)


@operator("onnx", "TopK@9")
def top_k_9(x: Value, *, k: int, axis: int = -1) -> tuple[Value, Value]:
    """TopK, with `k` as an attribute."""
    return sorting.top_k(x, k, axis)


@operator("onnx", "Unique")
def unique(x: Value, *, axis: int | None = None, sorted: bool = True) -> sorting.Distinct:
    """The distinct elements or slices, their first positions, the inverse map and their counts."""
    return sorting.unique(x.reshape(x.size) if axis is None else x, axis or 0, sorted)
