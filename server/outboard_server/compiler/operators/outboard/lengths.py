"""What lets one trace serve many shapes: lengths as numbers, and checks of what it assumed."""

from operator import eq, ge, gt, le, lt, ne
from typing import Literal

import numpy as np

from outboard_protocol.errors import StaleGraphError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.operators.arguments import read_int
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Value

_RELATIONS = {"==": eq, "!=": ne, "<": lt, "<=": le, ">": gt, ">=": ge}


@operator("outboard", "Length")
def length(x: Value, *, axis: int) -> Value:
    """`x.shape[axis]` as a Python int, which takes the dtype of the tensor that it meets."""
    return p.as_value(x.shape[p.axis_of(x, axis)])


@operator("outboard", "Assume")
def assume(
    a: Value, b: Value, *, relation: Literal["==", "!=", "<", "<=", ">", ">="]
) -> list[Value]:
    """Refuses the graph as stale unless two integers, such as lengths, are in this relation."""
    left, right = read_int(a, "a length"), read_int(b, "a length")
    if not _RELATIONS[relation](left, right):
        raise StaleGraphError(f"was traced for other lengths: {left} {relation} {right} is false")
    return []


@operator("outboard", "AssumeSpec")
def assume_spec(x: Value, *, dtype: np.dtype, shape: Ints) -> list[Value]:
    """Refuses the graph as stale unless `x` has this dtype and shape. -1 stands for any length."""
    pairs = zip(shape, x.shape, strict=False)
    if (x.dtype, x.ndim) != (dtype, len(shape)) or any(a >= 0 and a != b for a, b in pairs):
        axes = ", ".join("?" if extent < 0 else str(extent) for extent in shape)
        raise StaleGraphError(f"was traced for {dtype}[{axes}], and got {x}")
    return []
