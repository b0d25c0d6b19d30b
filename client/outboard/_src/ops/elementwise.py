"""Elementwise operations, named as in NumPy. All of them broadcast."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from outboard._src.ops.arguments import TensorLike, integer
from outboard._src.tensor import Tensor, apply, operation
from outboard_protocol import wire

__all__ = [
    "negative", "abs", "absolute", "sign", "floor", "ceil", "round", "rint", "reciprocal", "sqrt",
    "cbrt", "exp", "expm1", "log", "log1p", "erf", "sin", "cos", "tan", "sinh", "cosh", "tanh",
    "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh", "isnan", "isinf", "logical_not",
    "invert", "relu", "sigmoid", "softplus", "silu", "add", "subtract", "multiply", "divide",
    "floor_divide", "remainder", "mod", "fmod", "power", "arctan2", "maximum", "minimum", "equal",
    "less", "less_equal", "greater", "greater_equal", "logical_and", "logical_or", "logical_xor",
    "bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift", "not_equal", "square",
    "isfinite", "where", "clip", "astype", "leaky_relu", "elu", "gelu", "log2", "log10",
    "nan_to_num", "exp2", "hypot", "logaddexp", "trunc", "isclose",
]  # fmt: skip


def _unary(operator: str, doc: str) -> Callable[[TensorLike], Tensor]:
    def function(x: TensorLike, /) -> Tensor:
        return apply(operator, x)

    function.__doc__ = doc
    return function


def _binary(
    operator: str, doc: str, **attributes: Any
) -> Callable[[TensorLike, TensorLike], Tensor]:
    def function(a: TensorLike, b: TensorLike, /) -> Tensor:
        return apply(operator, a, b, **attributes)

    function.__doc__ = doc
    return function


def _comparison(operator: str, doc: str) -> Callable[[TensorLike, TensorLike], Tensor]:
    def function(a: TensorLike, b: TensorLike, /) -> Tensor:
        return apply(operator, _scalar_if_no_axes(a), _scalar_if_no_axes(b))

    function.__doc__ = doc
    return function


def _scalar_if_no_axes(x: TensorLike) -> TensorLike:
    """Unwrap a 0-d array: NumPy passes the scalar of `s == x` as one, and `x == s` must agree."""
    return x[()] if type(x) is np.ndarray and not x.ndim else x


negative = _unary("Neg", "Return `-x`.")
abs = absolute = _unary("Abs", "Return the absolute value.")
sign = _unary("Sign", "Return -1, 0 or 1.")
floor = _unary("Floor", "Round down.")
ceil = _unary("Ceil", "Round up.")
rint = _unary("Round", "Round to the nearest integer, and halves to the even one.")
reciprocal = _unary("Reciprocal", "Return `1 / x`.")
sqrt = _unary("Sqrt", "Return the square root.")
cbrt = _unary("outboard.Cbrt", "Return the cube root.")
exp = _unary("Exp", "Return `e ** x`.")
expm1 = _unary("Expm1", "Return `exp(x) - 1`, accurate near 0.")
log = _unary("Log", "Return the natural logarithm.")
log1p = _unary("Log1p", "Return `log(1 + x)`, accurate near 0.")
erf = _unary("Erf", "Return the error function.")
sin = _unary("Sin", "Return the sine.")
cos = _unary("Cos", "Return the cosine.")
tan = _unary("Tan", "Return the tangent.")
sinh = _unary("Sinh", "Return the hyperbolic sine.")
cosh = _unary("Cosh", "Return the hyperbolic cosine.")
tanh = _unary("Tanh", "Return the hyperbolic tangent.")
arcsin = _unary("Asin", "Return the inverse sine.")
arccos = _unary("Acos", "Return the inverse cosine.")
arctan = _unary("Atan", "Return the inverse tangent.")
arcsinh = _unary("Asinh", "Return the inverse hyperbolic sine.")
arccosh = _unary("Acosh", "Return the inverse hyperbolic cosine.")
arctanh = _unary("Atanh", "Return the inverse hyperbolic tangent.")
isnan = _unary("IsNaN", "Return whether each element is NaN.")
isinf = _unary("IsInf", "Return whether each element is infinite.")
logical_not = _unary("Not", "Return whether each element is 0.")
invert = _unary("BitwiseNot", "Return `~x`.")
relu = _unary("Relu", "Return `maximum(x, 0)`, with a gradient of 0 at 0.")
sigmoid = _unary("Sigmoid", "Return `1 / (1 + exp(-x))`.")
softplus = _unary("Softplus", "Return `log(1 + exp(x))`, without overflow.")
silu = _unary("Swish", "Return `x * sigmoid(x)`.")

add = _binary("Add", "Return `a + b`.")
subtract = _binary("Sub", "Return `a - b`.")
multiply = _binary("Mul", "Return `a * b`.")
divide = _binary("outboard.TrueDivide", "Return `a / b`.")
floor_divide = _binary("outboard.FloorDivide", "Return `a // b`.")
remainder = mod = _binary("Mod", "Return `a % b`, with the sign of `b`.")
fmod = _binary("Mod", "Return the remainder with the sign of `a`.", fmod=True)
power = _binary("outboard.Power", "Return `a ** b`.")
arctan2 = _binary("outboard.Atan2", "Return the angle of the point (b, a).")
hypot = _binary("outboard.Hypot", "Return `sqrt(a * a + b * b)`, without overflow.")
logaddexp = _binary("outboard.LogAddExp", "Return `log(exp(a) + exp(b))`, without overflow.")
maximum = _binary("Max", "Return the greater element. Equal ones share the gradient.")
minimum = _binary("Min", "Return the lesser element. Equal ones share the gradient.")
equal = _comparison("Equal", "Return `a == b`.")
less = _comparison("Less", "Return `a < b`.")
less_equal = _comparison("LessOrEqual", "Return `a <= b`.")
greater = _comparison("Greater", "Return `a > b`.")
greater_equal = _comparison("GreaterOrEqual", "Return `a >= b`.")
logical_and = _binary("And", "Return whether both elements are true.")
logical_or = _binary("Or", "Return whether either element is true.")
logical_xor = _binary("Xor", "Return whether exactly one element is true.")
bitwise_and = _binary("BitwiseAnd", "Return `a & b`.")
bitwise_or = _binary("BitwiseOr", "Return `a | b`.")
bitwise_xor = _binary("BitwiseXor", "Return `a ^ b`.")
left_shift = _binary("BitShift", "Return `a << b`.", direction="LEFT")
right_shift = _binary("BitShift", "Return `a >> b`.", direction="RIGHT")


def not_equal(a: TensorLike, b: TensorLike, /) -> Tensor:
    """Return `a != b`."""
    return logical_not(equal(a, b))


def square(x: TensorLike, /) -> Tensor:
    """Return `x * x`."""
    return multiply(x, x)


def isfinite(x: TensorLike, /) -> Tensor:
    """Return whether each element is neither NaN nor infinite."""
    return logical_not(isnan(x) | isinf(x))


@operation
def isclose(
    a: TensorLike, b: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Test whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    distance = abs(astype(maximum(a, b), np.float64) - astype(minimum(a, b), np.float64))
    is_near = (distance <= atol + rtol * abs(astype(b, np.float64))) & isfinite(distance)
    is_close = is_near | equal(a, b)
    return is_close | (isnan(a) & isnan(b)) if equal_nan else is_close


def round(x: TensorLike, decimals: int = 0) -> Tensor:
    """Round to a number of decimals, and halves to the even neighbour."""
    decimals = integer(decimals, "decimals")
    return apply("outboard.RoundDecimals", x, decimals=decimals) if decimals else rint(x)


def trunc(x: TensorLike, /) -> Tensor:
    """Round towards zero."""
    return where(less(x, 0), ceil(x), floor(x))


def exp2(x: TensorLike, /) -> Tensor:
    """Return `2 ** x`."""
    return power(2.0, x)


def log2(x: TensorLike, /) -> Tensor:
    """Return the logarithm to base 2."""
    return _logarithm(x, 2)


def log10(x: TensorLike, /) -> Tensor:
    """Return the logarithm to base 10."""
    return _logarithm(x, 10)


def _logarithm(x: TensorLike, base: int) -> Tensor:
    """Compute in float64, so that a power of the base rounds to a whole number."""
    quotient = log(astype(x, np.float64)) / math.log(base)
    return apply("CastLike", quotient, apply("outboard.Promote", x, to="float"))


@operation
def nan_to_num(
    x: TensorLike, *, nan: TensorLike = 0, posinf: TensorLike = None, neginf: TensorLike = None
) -> Tensor:
    """Replace NaN and the infinities; by default, with 0 and the dtype's extremes."""
    x = apply("Identity", x)
    if x.dtype.kind in "biu":
        return x
    largest = float(np.nextafter(x.dtype.type(np.inf), x.dtype.type(0)))
    result = where(x == math.inf, largest if posinf is None else posinf, x)
    result = where(x == -math.inf, -largest if neginf is None else neginf, result)
    return where(isnan(x), nan, result)


def where(condition: TensorLike, a: TensorLike, b: TensorLike, /) -> Tensor:
    """Return `a` where the condition holds, and `b` elsewhere."""
    return apply("Where", condition, a, b)


def clip(x: TensorLike, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    """Limit elements to [min, max]."""
    return apply("Clip", x, min, max)


def astype(x: TensorLike, dtype: Any) -> Tensor:
    """Convert elements to a dtype. Floats saturate an integer dtype, and NaN becomes 0."""
    return apply("Cast", x, to=wire.as_dtype(dtype))


def leaky_relu(x: TensorLike, negative_slope: float = 0.01) -> Tensor:
    """Return `x` where it is positive, and `negative_slope * x` elsewhere."""
    return apply("LeakyRelu", x, alpha=negative_slope)


def elu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """Return `x` where it is positive, and `alpha * expm1(x)` elsewhere."""
    return apply("Elu", x, alpha=alpha)


def gelu(x: TensorLike, approximate: bool = False) -> Tensor:
    """Return `x` times the standard normal distribution function, or its tanh approximation."""
    return apply("Gelu", x, approximate="tanh" if approximate not in (False, "none") else "none")


# The functions that a factory made get their public names, for `help` and for error messages.
for _name in __all__:
    if (_function := globals()[_name]).__name__ == "function":
        _function.__name__ = _function.__qualname__ = _name
