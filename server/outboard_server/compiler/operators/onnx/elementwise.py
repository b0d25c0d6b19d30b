"""Arithmetic, comparison and logic."""

import functools
import math
from typing import Literal

import numpy as np

from outboard_kernels.dtypes import BOOL, FLOATS
from outboard_protocol.errors import DtypeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, arithmetic
from outboard_server.compiler.operators.common import binary_operators, unary_operators
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Operand, Value

unary_operators(
    "onnx",
    Neg=(p.negative, "`-x`."),
    Round=(p.rint, "Rounds to the nearest integer, and halves to the even one."),
    Expm1=(p.expm1, "`exp(x) - 1`, accurate near 0."),
    Asinh=(p.arcsinh, "The inverse hyperbolic sine."),
    Acosh=(p.arccosh, "The inverse hyperbolic cosine."),
    Atanh=(p.arctanh, "The inverse hyperbolic tangent."),
    IsNaN=(lambda x: p.not_equal(x, x), "Whether each element is NaN."),
    BitwiseNot=(p.invert, "`~x`."),
)


@operator("onnx", "Identity", takes_sequences=True)
def identity(x: Operand) -> Value:
    """The same tensor or sequence."""
    return p.as_value(x)


binary_operators(
    "onnx",
    Add=(p.add, "`a + b`."),
    Sub=(p.subtract, "`a - b`."),
    Mul=(p.multiply, "`a * b`."),
    Div=(arithmetic.truncating_divide, "`a / b`, rounded toward zero for integers."),
    Pow=(arithmetic.power_as_base, "`a ** b`, in the dtype of `a`."),
    Equal=(p.equal, "`a == b`."),
    Less=(p.less, "`a < b`."),
    LessOrEqual=(p.less_equal, "`a <= b`."),
    Greater=(lambda a, b: a > b, "`a > b`."),
    GreaterOrEqual=(lambda a, b: a >= b, "`a >= b`."),
    And=(arithmetic.logical(p.bitwise_and), "Logical and."),
    Or=(arithmetic.logical(p.bitwise_or), "Logical or."),
    Xor=(arithmetic.logical(p.bitwise_xor), "Logical exclusive or."),
    BitwiseAnd=(p.bitwise_and, "`a & b`."),
    BitwiseOr=(p.bitwise_or, "`a | b`."),
    BitwiseXor=(p.bitwise_xor, "`a ^ b`."),
)


@operator("onnx", "Mod")
def mod(a: Operand, b: Operand, *, fmod: bool = False) -> Value:
    """The remainder, with the sign of `b` or, with `fmod`, of `a`."""
    return p.fmod(a, b) if fmod else p.remainder(a, b)


@operator("onnx", "BitShift")
def bit_shift(a: Operand, b: Operand, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    """`a << b` or `a >> b`."""
    return p.left_shift(a, b) if direction == "LEFT" else p.right_shift(a, b)


@operator("onnx", "Sum")
def total(first: Value, *others: Value) -> Value:
    """The elementwise sum."""
    return arithmetic.sum_of([first, *others])


@operator("onnx", "Mean")
def mean(first: Value, *others: Value) -> Value:
    """The elementwise mean."""
    return arithmetic.mean_of([first, *others])


@operator("onnx", "Max")
def maximum(first: Operand, *others: Operand) -> Value:
    """The elementwise maximum."""
    return functools.reduce(p.maximum, others, p.as_value(first))


@operator("onnx", "Min")
def minimum(first: Operand, *others: Operand) -> Value:
    """The elementwise minimum."""
    return functools.reduce(p.minimum, others, p.as_value(first))


@operator("onnx", "Clip")
def clip(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Value:
    """Limits elements to [low, high]."""
    return activations.clip(p.strong(x), low, high)


@operator("onnx", "Clip@10")
def clip_to_attributes(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    """Limits elements to [min, max]."""
    return activations.clip(x, min, max)


@operator("onnx", "Where")
def where(condition: Operand, a: Operand, b: Operand) -> Value:
    """`a` where the condition holds, and `b` elsewhere."""
    condition = p.as_value(condition)
    result = p.where(condition, a, b)
    if condition.known is not None and not condition.shape:  # Only one side need be computed.
        return p.broadcast_to(result.operands[1 if condition.known else 2], result.shape)
    return result


@operator("onnx", "IsInf")
def is_inf(x: Value, *, detect_negative: bool = True, detect_positive: bool = True) -> Value:
    """Whether each element is infinite."""
    if x.dtype not in FLOATS:
        return p.full(x.shape, False, BOOL)
    return (p.equal(x, -math.inf) & detect_negative) | (p.equal(x, math.inf) & detect_positive)


@operator("onnx", "Cast")
def cast(x: Operand, *, to: np.dtype, saturate: bool = True, round_mode: str = "up") -> Value:
    """Converts elements. Floats saturate an integer dtype, and NaN becomes 0.

    `saturate` and `round_mode` concern only 8-bit floats, which are not supported.
    """
    return p.cast(p.as_value(x), to)


@operator("onnx", "CastLike")
def cast_like(x: Operand, like: Operand, *, saturate: bool = True, round_mode: str = "up") -> Value:
    """Converts elements to the dtype of another tensor, as Cast does."""
    return p.cast(p.as_value(x), p.strong(like).dtype)


@operator("onnx", "BitCast")
def bit_cast(x: Value, *, to: np.dtype) -> Value:
    """The same bits as another dtype of the same width. Floats are not supported."""
    if to.itemsize != x.dtype.itemsize:
        raise DtypeError(f"{to} is not as wide as the elements of {x}")
    if to != x.dtype and {to, x.dtype} & FLOATS:
        raise DtypeError(f"cannot view {x} as {to}: only integers and bools are supported")
    return x.astype(to)  # Integers wrap around, which keeps their bits.
