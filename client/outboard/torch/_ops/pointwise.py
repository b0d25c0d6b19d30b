"""Arithmetic, comparison and logic, element by element."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import (
    Number,
    Tensor,
    aten,
    cast,
    common_dtype,
    expects,
    lowers,
    node,
    performs,
    prims,
    tensor,
    widened,
)

_Formula = Callable[..., Any]


def pointwise(*operators: Any, numbers: bool = True) -> Callable[[_Formula], _Formula]:
    """Register a formula. It gets its operands in the dtype in which the result is computed."""

    def register(formula: _Formula) -> _Formula:
        @lowers(*operators, numbers=numbers)
        def lower(*args: Any, **kwargs: Any) -> Tensor:
            dtype = widened(expects().dtype)

            def converted(x: Any) -> Any:
                return cast(x, dtype) if isinstance(x, torch.Tensor | Number) else x

            result = formula(*map(converted, args), **{k: converted(x) for k, x in kwargs.items()})
            return tensor(result, expects(), dtype=dtype) if type(result) is Value else result

        return formula

    return register


def _both(name: str) -> list[Any]:
    """Return the operators of this name among ATen's and those that decompositions end in."""
    return [getattr(library, name) for library in (aten, prims) if hasattr(library, name)]


_SAME_ON_THE_SERVER = {
    "abs": "onnx.Abs", "acos": "onnx.Acos", "acosh": "onnx.Acosh", "asin": "onnx.Asin",
    "asinh": "onnx.Asinh", "atan": "onnx.Atan", "atan2": "outboard.Atan2", "atanh": "onnx.Atanh",
    "bitwise_and": "onnx.BitwiseAnd", "bitwise_not": "onnx.BitwiseNot",
    "bitwise_or": "onnx.BitwiseOr", "bitwise_xor": "onnx.BitwiseXor", "cbrt": "outboard.Cbrt",
    "ceil": "onnx.Ceil", "cos": "onnx.Cos", "cosh": "onnx.Cosh", "erf": "onnx.Erf",
    "exp": "onnx.Exp", "expm1": "onnx.Expm1", "floor": "onnx.Floor",
    "floor_divide": "outboard.FloorDivide", "hypot": "outboard.Hypot", "log": "onnx.Log",
    "log1p": "onnx.Log1p", "logaddexp": "outboard.LogAddExp", "maximum": "onnx.Max",
    "minimum": "onnx.Min", "mul": "onnx.Mul", "neg": "onnx.Neg", "reciprocal": "onnx.Reciprocal",
    "relu": "onnx.Relu", "remainder": "onnx.Mod", "sigmoid": "onnx.Sigmoid", "sin": "onnx.Sin",
    "sinh": "onnx.Sinh", "sqrt": "onnx.Sqrt", "tan": "onnx.Tan", "tanh": "onnx.Tanh",
}  # fmt: skip
for _name, _operator in _SAME_ON_THE_SERVER.items():
    pointwise(*_both(_name))(functools.partial(node, _operator))


@pointwise(aten.add, prims.add)
def add(a: Tensor, b: Tensor, alpha: Tensor | None = None) -> Value:
    return node("onnx.Add", a, b if alpha is None else alpha * b)


@pointwise(aten.sub, prims.sub)
def subtract(a: Tensor, b: Tensor, alpha: Tensor | None = None) -> Value:
    return node("onnx.Sub", a, b if alpha is None else alpha * b)


@pointwise(aten.rsub)
def subtract_from(a: Tensor, b: Tensor, alpha: Tensor | None = None) -> Value:
    return subtract(b, a, alpha)


@pointwise(aten.div, prims.div)
def divide(a: Tensor, b: Tensor, *, rounding_mode: str | None = None) -> Value | Tensor:
    if rounding_mode == "floor":
        return node("outboard.FloorDivide", a, b)
    if rounding_mode == "trunc" and a.is_floating_point():
        return (a / b).trunc()
    return node("onnx.Div", a, b)


@pointwise(aten.addcmul)
def add_product(x: Tensor, a: Tensor, b: Tensor, *, value: Tensor | None = None) -> Tensor:
    return x + (a if value is None else value * a) * b


@pointwise(aten.addcdiv)
def add_quotient(x: Tensor, a: Tensor, b: Tensor, *, value: Tensor | None = None) -> Tensor:
    return x + (a if value is None else value * a) / b


@pointwise(aten.lerp)
def interpolate(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    # Measuring from the nearer end makes the weights 0 and 1 exact.
    is_near_start = weight.abs() < 0.5
    base = torch.where(is_near_start, start, end)
    return base + torch.where(is_near_start, weight, weight - 1) * (end - start)


@pointwise(aten.rsqrt, prims.rsqrt)
def reciprocal_root(x: Tensor) -> Tensor:
    return x.sqrt().reciprocal()


@pointwise(aten.pow.Tensor_Tensor, aten.pow.Scalar, prims.pow)
def power(base: Tensor, exponent: Tensor) -> Value | Tensor:
    if base.is_floating_point():
        return node("outboard.Power", base, exponent)
    # A negative power of an integer is rounded to 0, except those of 1 and -1.
    is_negative = exponent < 0
    result = node("outboard.Power", base, torch.where(is_negative, exponent & 1, exponent))
    return node("onnx.Where", is_negative & (base.abs() != 1), cast(0, base.dtype), result)


_CHEAP_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    0: torch.ones_like,
    1: torch.clone,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: torch.sqrt,
    -0.5: torch.rsqrt,
    -1: torch.reciprocal,
    -2: lambda x: (x * x).reciprocal(),
}


@performs(aten.pow.Tensor_Scalar)
def changing_power(base: Tensor, exponent: float) -> Any:
    """Keep a float exponent out of the recipe, as it may be another at each call."""
    is_general = type(exponent) is float and exponent not in _CHEAP_POWERS
    return prims.pow(base, exponent) if is_general and base.is_floating_point() else NotImplemented


@pointwise(aten.pow.Tensor_Scalar, numbers=False)
def fixed_power(base: Tensor, exponent: float) -> Value | Tensor:
    if exponent < 0 and not base.is_floating_point():
        raise RuntimeError("Integers to negative integer powers are not allowed.")
    cheap = _CHEAP_POWERS.get(exponent)
    return cheap(base) if cheap else power(base, cast(exponent, base.dtype))


@pointwise(aten.trunc, prims.trunc)
def truncate(x: Tensor) -> Tensor:
    return torch.where(x < 0, x.ceil(), x.floor())


@pointwise(aten.clamp)
def clamp(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


@lowers(aten.where.self, prims.where)
def where(condition: Tensor, a: Tensor, b: Tensor) -> Value:
    return node("onnx.Where", condition, cast(a, expects().dtype), cast(b, expects().dtype))


@lowers(aten.masked_fill, numbers=True)
def masked_fill(x: Tensor, mask: Tensor, value: Tensor | Number) -> Value:
    return node("onnx.Where", mask, cast(value, x.dtype), x)


def _compare(operator: str, a: Tensor, b: Tensor | Number) -> Value:
    dtype = common_dtype(a, b)
    return node(operator, cast(a, dtype), cast(b, dtype))


_COMPARISONS = {
    "eq": "onnx.Equal", "ge": "onnx.GreaterOrEqual", "gt": "onnx.Greater",
    "le": "onnx.LessOrEqual", "lt": "onnx.Less",
}  # fmt: skip
for _name, _operator in _COMPARISONS.items():
    lowers(*_both(_name), numbers=True)(functools.partial(_compare, _operator))


@lowers(aten.ne, prims.ne, numbers=True)
def not_equal(a: Tensor, b: Tensor | Number) -> Value:
    return node("onnx.Not", _compare("onnx.Equal", a, b))


def _logical(operator: str, *operands: Tensor) -> Value:
    return node(operator, *(x.bool() for x in operands))


for _name in ("and", "not", "or", "xor"):
    lowers(getattr(aten, f"logical_{_name}"))(functools.partial(_logical, f"onnx.{_name.title()}"))

lowers(aten.isnan)(functools.partial(node, "onnx.IsNaN"))
lowers(aten.isinf)(functools.partial(node, "onnx.IsInf"))


@lowers(prims.isfinite)
def is_finite(x: Tensor) -> Tensor:
    return x.abs() < math.inf


@pointwise(aten.sign, aten.sgn, prims.sign)
def sign(x: Tensor) -> Tensor:
    # PyTorch gives 0 for NaN, where the server's operator gives NaN.
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@pointwise(aten.round.default, prims.round)
def round_to_even(x: Tensor) -> Value:
    return node("onnx.Round", x)


@pointwise(aten.round.decimals)
def round_to_decimals(x: Tensor, *, decimals: int) -> Value:
    return node("outboard.RoundDecimals", x, decimals=decimals)


@pointwise(aten.fmod, prims.fmod)
def truncated_remainder(a: Tensor, b: Tensor) -> Value:
    return node("onnx.Mod", a, b, fmod=True)


@pointwise(aten.fmax, prims.fmax)
def larger_number(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a >= b) | b.isnan(), a, b)


@pointwise(aten.fmin, prims.fmin)
def smaller_number(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a <= b) | b.isnan(), a, b)


@pointwise(aten.exp2, prims.exp2)
def power_of_two(x: Tensor) -> Value | Tensor:
    return power(cast(2, x.dtype), x)


def _logarithm(base: int, x: Tensor) -> Tensor:
    """Take the whole part out first, so that a power of the base has an exact logarithm."""
    limit = int(-math.log(torch.finfo(x.dtype).tiny, base))
    whole = (x.log() / math.log(base)).round().clamp(-limit, limit)
    return whole + (x / base**whole).log() / math.log(base)


pointwise(aten.log2, prims.log2)(functools.partial(_logarithm, 2))
pointwise(aten.log10, prims.log10)(functools.partial(_logarithm, 10))


@pointwise(aten.angle)
def angle(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)
