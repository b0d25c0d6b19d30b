"""Elementwise functions of NumPy's whose plain formulas would overflow or lose digits."""

import math
import sys

import numpy as np

from outboard_kernels.dtypes import FLOAT64, FLOATS
from outboard_server.compiler import primitives as p
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Operand, Value


@operator("outboard", "Hypot")
def hypot(a: Operand, b: Operand) -> Value:
    """`sqrt(a * a + b * b)`, which overflows only if the result does."""
    x, y, dtype = _as_wide_floats(a, b)
    larger = p.stop_gradient(p.maximum(abs(x), abs(y)))
    is_regular = (larger > 0) & (larger < math.inf)
    unit = p.where(is_regular, larger, 1)
    across, along = p.where(is_regular, x, 1) / unit, p.where(is_regular, y, 1) / unit
    length = p.where(is_regular, unit * p.sqrt(across * across + along * along), larger)
    is_infinite = p.equal(abs(x), math.inf) | p.equal(abs(y), math.inf)  # Infinity beats NaN.
    return p.where(is_infinite, math.inf, length).astype(dtype)


@operator("outboard", "LogAddExp")
def log_add_exp(a: Operand, b: Operand) -> Value:
    """`log(exp(a) + exp(b))`, without overflow."""
    x, y, dtype = _as_wide_floats(a, b)
    # Unlike `maximum` and `abs`, a choice keeps derivatives of every order exact where x == y.
    high, low = p.where(x >= y, x, y), p.where(x >= y, y, x)
    is_same_infinity = p.equal(x, y) & p.equal(abs(x), math.inf)
    total = high + p.log1p(p.exp(p.where(is_same_infinity, 0, low - high)))
    return p.where(is_same_infinity, p.maximum(x, y), total).astype(dtype)


@operator("outboard", "RoundDecimals")
def round_decimals(x: Value, *, decimals: int) -> Value:
    """Rounds to a multiple of `10 ** -decimals`, and halves to the even one."""
    if x.dtype not in FLOATS and decimals >= 0:
        return x
    wide = p.widened(x) if x.dtype in FLOATS else x.astype(FLOAT64)
    scale = 10.0 ** min(abs(decimals), sys.float_info.max_10_exp)
    if decimals < 0:
        multiple = p.rint(wide / scale)
        return p.where(p.equal(multiple, 0), multiple, multiple * scale).astype(x.dtype)
    # A number that overflows when it is scaled has no digits that far behind the point.
    scaled = wide * scale
    rounded = p.where(abs(scaled) < math.inf, p.rint(scaled) / scale, p.stop_gradient(wide))
    return rounded.astype(x.dtype)


def _as_wide_floats(a: Operand, b: Operand) -> tuple[Value, Value, np.dtype]:
    """Return both operands as floats of at least 32 bits, and the dtype of their result."""
    common = p.floating(p.promote(a, b)[0])
    wide = p.widened(common).dtype
    return p.as_value(a).astype(wide), p.as_value(b).astype(wide), common.dtype
