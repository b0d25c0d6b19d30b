"""Arithmetic that keeps its operands' dtype, as ONNX's and Caffe2's does."""

import functools
from collections.abc import Callable, Sequence

from outboard_kernels.dtypes import BOOL, FLOAT64, FLOATS, HALVES
from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Operand, Value


def logical(bitwise: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """Return a function that applies a bitwise primitive to its operands as bools."""
    return lambda a, b: bitwise(a.astype(BOOL), b.astype(BOOL))


def truncating_divide(a: Operand, b: Operand) -> Value:
    """Divide as C does, rounding a quotient of integers toward zero. An integer over 0 is 0."""
    x, y = p.promote(a, b)
    if x.dtype in HALVES:
        return p.divide(a, b)  # `promote` would round a Python number to 16 bits.
    return x / y if x.dtype in FLOATS else (x - p.fmod(x, y)) // y


def power_as_base(base: Operand, exponent: Operand) -> Value:
    """Return a power in the dtype of its base, whatever that of the exponent."""
    x, y = p.strong(base), p.as_value(exponent)
    if x.dtype in FLOATS:
        return (p.accumulating(x) ** y).astype(x.dtype)
    return (x.astype(FLOAT64) ** y if y.dtype in FLOATS else x**y).astype(x.dtype)


def sum_of(terms: Sequence[Value]) -> Value:
    return functools.reduce(p.add, map(p.accumulating, terms)).astype(p.common_dtype(terms))


def mean_of(terms: Sequence[Value]) -> Value:
    total = functools.reduce(p.add, map(p.averaging, terms))
    return truncating_divide(total, len(terms)).astype(p.common_dtype(terms))
