"""Arithmetic that keeps its operands' dtype, as ONNX's and Caffe2's does."""

import functools
from collections.abc import Callable, Sequence

from outboard_kernels.dtypes import BOOL, FLOAT64, FLOATS, HALVES, INT64
from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Operand, Value


def accumulating(x: Value) -> Value:
    """16-bit floats as float32, and all else as it is."""
    return p.widened(x) if x.dtype in HALVES else x


def averaging(x: Value) -> Value:
    """As `accumulating`, and integers in 64 bits: a sum may overflow where its mean does not."""
    return x.astype(INT64) if x.dtype.kind in "biu" and x.dtype.itemsize < 8 else accumulating(x)


def logical(bitwise: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """A bitwise primitive, applied to the truth of its operands."""
    return lambda a, b: bitwise(a.astype(BOOL), b.astype(BOOL))


def truncating_divide(a: Operand, b: Operand) -> Value:
    """C's division, which rounds a quotient of integers toward zero. An integer over 0 is 0."""
    x, y = p.promote(a, b)
    if x.dtype in HALVES:
        return p.divide(a, b)  # `promote` has rounded a Python number to 16 bits
    return x / y if x.dtype in FLOATS else (x - p.fmod(x, y)) // y


def power_as_base(base: Operand, exponent: Operand) -> Value:
    """A power in the dtype of its base, whatever that of the exponent."""
    x, y = p.strong(base), p.as_value(exponent)
    if x.dtype in FLOATS:
        return (accumulating(x) ** y).astype(x.dtype)
    return (x.astype(FLOAT64) ** y if y.dtype in FLOATS else x**y).astype(x.dtype)


def sum_of(terms: Sequence[Value]) -> Value:
    return functools.reduce(p.add, map(accumulating, terms)).astype(p.common_dtype(terms))


def mean_of(terms: Sequence[Value]) -> Value:
    total = functools.reduce(p.add, map(averaging, terms))
    return truncating_divide(total, len(terms)).astype(p.common_dtype(terms))
