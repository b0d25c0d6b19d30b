"""What lets one trace serve many shapes: lengths as numbers, and checks of what it assumed."""

import contextlib
from collections.abc import Callable
from operator import add, eq, floordiv, ge, gt, le, lt, mod, mul, ne, sub, truediv
from typing import Any, Literal

import numpy as np

from outboard_kernels.dtypes import FLOAT64, INT64
from outboard_protocol.errors import StaleGraphError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.operators.arguments import read_int, scalar
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Value

_RELATIONS = {"==": eq, "!=": ne, "<": lt, "<=": le, ">": gt, ">=": ge}
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": add,
    "-": sub,
    "*": mul,
    "/": truediv,
    "//": floordiv,
    "%": mod,
    "**": pow,
}


@operator("outboard", "Length")
def length(x: Value, *, axis: int) -> Value:
    """`x.shape[axis]` as a Python int, which takes the dtype of the tensor that it meets."""
    return p.as_value(x.shape[p.axis_of(x, axis)])


@operator("outboard", "Arithmetic")
def arithmetic(
    a: p.Operand, b: p.Operand, *, operation: Literal["+", "-", "*", "/", "//", "%", "**"]
) -> Value:
    """Python's arithmetic on two numbers, such as lengths, except that a power is always a float.

    Refuses the graph as stale if Python would raise, if the result is beyond int64's range, or if
    a power's base is not positive.
    """
    operands = [scalar(p.as_value(operand), "an operand") for operand in (a, b)]
    for operand in operands:
        p.require_dtype(operand, frozenset({INT64, FLOAT64}), "int64 or float64")
    left, right = (operand.read_numbers()[0] for operand in operands)
    with contextlib.suppress(ArithmeticError):
        is_power = operation == "**"
        if not is_power or left > 0:
            result = _OPERATIONS[operation](left, right * 1.0 if is_power else right)
            if abs(result) < 2**63:
                # As a constant, it stays known to the compiler after a loop and within one.
                return p.as_value(result)
    raise StaleGraphError(
        f"was traced for other lengths: cannot compute {left} {operation} {right}"
    )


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
