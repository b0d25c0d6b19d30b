"""Registers whole tables of elementwise operators that have no attributes."""

from collections.abc import Callable

from outboard_kernels.dtypes import BOOL
from outboard_server.compiler import primitives as p
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Operand, Value, as_value

Unary = Callable[[Value], Value]
Binary = Callable[[Value, Value], Value]

# What ONNX and Caffe2 name and define alike.
COMMON_UNARY: dict[str, tuple[Unary, str]] = {
    "Abs": (p.absolute, "The absolute value."),
    "Sign": (p.sign, "-1, 0 or 1."),
    "Floor": (p.floor, "Rounds down."),
    "Ceil": (p.ceil, "Rounds up."),
    "Reciprocal": (lambda x: 1 / x, "`1 / x`."),
    "Sqrt": (p.sqrt, "The square root."),
    "Exp": (p.exp, "`e ** x`."),
    "Log": (p.log, "The natural logarithm."),
    "Log1p": (p.log1p, "`log(1 + x)`, accurate near 0."),
    "Erf": (p.erf, "The error function."),
    "Sin": (p.sin, "The sine."),
    "Cos": (p.cos, "The cosine."),
    "Tan": (p.tan, "The tangent."),
    "Sinh": (p.sinh, "The hyperbolic sine."),
    "Cosh": (p.cosh, "The hyperbolic cosine."),
    "Tanh": (p.tanh, "The hyperbolic tangent."),
    "Asin": (p.arcsin, "The inverse sine."),
    "Acos": (p.arccos, "The inverse cosine."),
    "Atan": (p.arctan, "The inverse tangent."),
    "Not": (lambda x: ~x.astype(BOOL), "Logical not."),
}


def unary_operators(domain: str, **table: tuple[Unary, str]) -> None:
    """Register an operator for each entry, which maps its name to its function and its summary."""
    for name, (function, doc) in table.items():
        operator(domain, name, doc=doc)(_unary(function))


def binary_operators(domain: str, **table: tuple[Binary, str]) -> None:
    for name, (function, doc) in table.items():
        operator(domain, name, doc=doc)(_binary(function))


def _unary(function: Unary) -> Callable[[Operand], Value]:
    def lower(x: Operand) -> Value:
        return function(as_value(x))

    return lower


def _binary(function: Binary) -> Callable[[Operand, Operand], Value]:
    def lower(a: Operand, b: Operand) -> Value:
        return function(as_value(a), as_value(b))

    return lower
