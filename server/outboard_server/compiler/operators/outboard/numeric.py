"""Arithmetic with NumPy's dtypes, where ONNX has no such operator or chooses another dtype."""

from typing import Literal

import numpy as np

from outboard_kernels.dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT64
from outboard_protocol.errors import GraphError
from outboard_protocol.wire import Weakness
from outboard_server.compiler import primitives as p
from outboard_server.compiler.operators.common import binary_operators, unary_operators
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value

unary_operators("outboard", Cbrt=(p.cbrt, "The cube root."))
binary_operators(
    "outboard",
    TrueDivide=(p.divide, "`a / b`, a float even for integers."),
    FloorDivide=(p.floor_divide, "`a // b`. An integer over 0 is 0."),
    Power=(p.power, "`a ** b`, in the operands' common dtype."),
    Atan2=(p.arctan2, "The angle of the point (b, a)."),
)


@operator("outboard", "Number")
def number(*, value: np.ndarray, keeps_float64: bool = False) -> Value:
    """A Python int or float, which takes the dtype of the tensor that it is combined with.

    With `keeps_float64` it is an np.float64, which takes the dtype only of a float tensor.
    """
    if value.shape or value.dtype not in (INT64, UINT64, FLOAT64):
        raise GraphError("the value must be a scalar of int64, uint64 or float64")
    result = p.as_value(value.item())
    result.weak = Weakness.FLOAT64 if keeps_float64 else Weakness.PYTHON
    return result


@operator("outboard", "Promote")
def promote(x: Value, *, to: Literal["float", "sum", "wide"]) -> Value:
    """Integers and bools as the dtype of their mean (float32) or their sum (64 bits).

    With "wide", any tensor as a float of at least 32 bits.
    """
    if to == "wide":
        return p.widened(x)
    if to == "float" or x.dtype in FLOATS:
        return p.floating(x)
    return x.astype(INT64 if x.dtype == BOOL or x.dtype.kind == "i" else UINT64)


@operator("outboard", "Read", "Assign")
def copy(x: Value) -> Value:
    """A copy out of a blob or into one. Its name makes an error there easy to place."""
    return x
