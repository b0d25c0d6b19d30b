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
def power(base: Tensor, exponent: Tensor) -> Value:
    return node("outboard.Power", base, exponent)


@pointwise(aten.pow.Tensor_Scalar, numbers=False)
def fixed_power(base: Tensor, exponent: float) -> Value | Tensor:
    if exponent in (1, 2, 3):  # Products are far cheaper than a power.
        return functools.reduce(torch.mul, [base] * int(exponent))
    if exponent in (0.5, -0.5):
        return base.sqrt() if exponent > 0 else base.rsqrt()
    return power(base, cast(exponent, base.dtype))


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
