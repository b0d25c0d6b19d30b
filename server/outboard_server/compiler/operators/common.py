"""Registers tables of elementwise operators, and the operators that ONNX and Caffe2 share."""

from collections.abc import Callable

from outboard_kernels.dtypes import BOOL, INT64
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, arranging
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Operand, Value, as_value

Unary = Callable[[Value], Value]
Binary = Callable[[Value, Value], Value]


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


_UNARY: dict[str, tuple[Unary, str]] = {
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
    "Relu": (p.relu, "`max(x, 0)`."),
    "Sigmoid": (p.sigmoid, "`1 / (1 + exp(-x))`."),
    "Softsign": (activations.softsign, "`x / (1 + abs(x))`."),
    "Mish": (activations.mish, "`x * tanh(softplus(x))`."),
    "Not": (lambda x: ~x.astype(BOOL), "Logical not."),
}
unary_operators("caffe2", **_UNARY)
unary_operators("onnx", **_UNARY)


@operator("caffe2", "LeakyRelu")
@operator("onnx", "LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    """`x` where it is positive, and `alpha * x` elsewhere."""
    return activations.leaky_relu(x, alpha)


@operator("caffe2", "ThresholdedRelu")
@operator("onnx", "ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    """`x` where it is above `alpha`, and 0 elsewhere."""
    return activations.thresholded_relu(x, alpha)


@operator("caffe2", "Elu")
@operator("onnx", "Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return activations.elu(x, alpha)


@operator("caffe2", "HardSigmoid")
@operator("onnx", "HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    """`alpha * x + beta`, limited to [0, 1]."""
    return activations.hard_sigmoid(x, alpha, beta)


@operator("caffe2", "Flatten")
@operator("onnx", "Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    """A matrix, with the axes before `axis` as its rows."""
    return arranging.flatten(x, axis)


@operator("caffe2", "Size")
@operator("onnx", "Size")
def size_of(x: Value) -> Value:
    """The number of elements."""
    return p.constant(x.size, INT64)
