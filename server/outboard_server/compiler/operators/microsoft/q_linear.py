"""Operators that dequantise their inputs, compute in floats, and quantise their result.

ONNX's quantised operators explain `straight_through`.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias, Unpack

from outboard_kernels.dtypes import BOOL, INT8, UINT8
from outboard_protocol.errors import DtypeError, InvalidArgumentError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, arranging
from outboard_server.compiler.operators.arguments import scalar
from outboard_server.compiler.operators.microsoft.layers import (
    Sliding,
    channels_first,
    channels_to_end,
)
from outboard_server.compiler.operators.onnx import pooling
from outboard_server.compiler.operators.onnx.quantization import dequantize_linear, quantize_linear
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.scope import Scope

_Quantized: TypeAlias = tuple[Value, Value, Value | None]  # integers, a scale and a zero point

operator("microsoft", "QuantizeLinear", doc="As ONNX's, but at any opset.")(quantize_linear)
operator("microsoft", "DequantizeLinear", doc="As ONNX's, but at any opset.")(dequantize_linear)


def _in_floats(
    function: Callable[..., Value],
    inputs: Sequence[_Quantized],
    y_scale: Value,
    y_zero_point: Value | None,
    straight_through: bool,
    scope: Scope,
) -> Value:
    """Apply a function to the numbers that the inputs stand for, and quantise its result."""
    numbers = [
        dequantize_linear(
            x,
            scalar(scale, "a scale"),
            None if zero_point is None else scalar(zero_point, "a zero point"),
            straight_through=straight_through,
        )
        for x, scale, zero_point in inputs
    ]
    if y_zero_point is None:
        # The result has the inputs' dtype, which floats that stand in for them do not show.
        dtypes = {part.dtype for x, _, zero in inputs for part in (x, zero) if part is not None}
        if len(dtypes := dtypes & {INT8, UINT8}) != 1:
            raise DtypeError("needs the result's zero point, to tell int8 from uint8")
        y_zero_point = p.full((), 0, *dtypes)
    grid = scalar(y_scale, "y_scale"), scalar(y_zero_point, "y_zero_point")
    y = function(*numbers)
    return quantize_linear(y, *grid, straight_through=straight_through, scope=scope)


def _binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @operator("microsoft", f"QLinear{name}", doc=f"{name} of quantized tensors.")
    def lower(
        a: Value,
        a_scale: Value,
        a_zero_point: Value | None,
        b: Value,
        b_scale: Value,
        b_zero_point: Value | None,
        y_scale: Value,
        y_zero_point: Value | None = None,
        *,
        straight_through: bool = False,
        scope: Scope,
    ) -> Value:
        inputs = (a, a_scale, a_zero_point), (b, b_scale, b_zero_point)
        return _in_floats(function, inputs, y_scale, y_zero_point, straight_through, scope)


_binary("Add", p.add)
_binary("Mul", p.multiply)


@operator("microsoft", "QLinearSigmoid")
def q_linear_sigmoid(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    straight_through: bool = False,
    scope: Scope,
) -> Value:
    """Sigmoid of a quantized tensor."""
    inputs = [(x, x_scale, x_zero_point)]
    return _in_floats(p.sigmoid, inputs, y_scale, y_zero_point, straight_through, scope)


@operator("microsoft", "QLinearLeakyRelu")
def q_linear_leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 0.01,
    straight_through: bool = False,
    scope: Scope,
) -> Value:
    """LeakyRelu of a quantized tensor."""

    def leaky_relu(x: Value) -> Value:
        return activations.leaky_relu(x, alpha)

    inputs = [(x, x_scale, x_zero_point)]
    return _in_floats(leaky_relu, inputs, y_scale, y_zero_point, straight_through, scope)


@operator("microsoft", "QLinearSoftmax")
def q_linear_softmax(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value,
    *,
    opset: int,
    axis: int = -1,
    straight_through: bool = False,
    scope: Scope,
) -> Value:
    """Softmax of a quantized tensor, as that opset defines it."""

    def softmax(x: Value) -> Value:
        if opset < 13:
            return p.reshape(activations.softmax(arranging.as_matrix(x, axis), -1), x.shape)
        return activations.softmax(x, axis)

    inputs = [(x, x_scale, x_zero_point)]
    step = 1 / p.floor(1 / y_scale)  # ONNX Runtime divides 1 into a whole number of steps.
    return _in_floats(softmax, inputs, step, y_zero_point, straight_through, scope)


@operator("microsoft", "QLinearAveragePool")
def q_linear_average_pool(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    kernel_shape: Ints,
    ceil_mode: bool = False,
    channels_last: bool = False,
    count_include_pad: bool = False,
    straight_through: bool = False,
    scope: Scope,
    **window: Unpack[Sliding],
) -> Value:
    """AveragePool of a quantized tensor."""

    def pool(x: Value) -> Value:
        return pooling.average_pool(
            x,
            kernel_shape=kernel_shape,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            **window,
        )

    inputs = [(channels_first(x, channels_last), x_scale, x_zero_point)]
    y = _in_floats(pool, inputs, y_scale, y_zero_point, straight_through, scope)
    return channels_to_end(y, channels_last)


@operator("microsoft", "QLinearGlobalAveragePool")
def q_linear_global_average_pool(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    *,
    channels_last: bool = False,
    straight_through: bool = False,
    scope: Scope,
) -> Value:
    """GlobalAveragePool of a quantized tensor."""
    pool = pooling.global_average_pool
    inputs = [(channels_first(x, channels_last), x_scale, x_zero_point)]
    y = _in_floats(pool, inputs, y_scale, y_zero_point, straight_through, scope)
    return channels_to_end(y, channels_last)


@operator("microsoft", "QLinearConcat")
def q_linear_concat(
    y_scale: Value,
    y_zero_point: Value,
    *parts: Value,
    axis: int,
    straight_through: bool = False,
    scope: Scope,
) -> Value:
    """Concat of quantized tensors, each followed by its scale and its zero point."""
    if len(parts) % 3:
        raise InvalidArgumentError("each tensor must be followed by its scale and its zero point")

    def join(*numbers: Value) -> Value:
        return p.concatenate(numbers, axis)

    inputs = list(zip(parts[::3], parts[1::3], parts[2::3], strict=True))
    return _in_floats(join, inputs, y_scale, y_zero_point, straight_through, scope)


@operator("microsoft", "QLinearWhere")
def q_linear_where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    *,
    straight_through: bool = False,
    scope: Scope,
) -> Value:
    """Where of quantized tensors."""
    p.require_dtype(condition, {BOOL}, "a condition of bools")

    def choose(a: Value, b: Value) -> Value:
        return p.where(condition, a, b)

    inputs = (a, a_scale, a_zero_point), (b, b_scale, b_zero_point)
    return _in_floats(choose, inputs, y_scale, y_zero_point, straight_through, scope)
