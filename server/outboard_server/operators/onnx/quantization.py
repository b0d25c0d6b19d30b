"""Integers that stand for `(integer - zero_point) * scale`.

Their products are taken in float64, which is exact for them and has the vendors' kernels.
"""

from typing import Literal, TypeAlias

import numpy as np

from outboard.errors import DtypeError, ShapeError
from outboard_kernels.dtypes import FLOAT64, FLOATS, INT8, INT32, INT64, INTEGERS, UINT8
from outboard_server import functions as f
from outboard_server import primitives as p
from outboard_server.operators.arguments import scalar
from outboard_server.operators.onnx.layers import AutoPad, conv
from outboard_server.operators.registry import Ints, operator
from outboard_server.primitives import Value

_DtypeOrUnset: TypeAlias = Literal[0] | np.dtype
_QUANTIZED = frozenset(dtype for dtype in INTEGERS if dtype.itemsize <= 4)


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """One value for all of `x`, for each index along `axis` or for each block, to broadcast."""
    if parameter.size == 1 and (parameter.ndim <= 1 or not block_size):
        return parameter.reshape()
    if not block_size:
        return f.per_channel(parameter, x, axis)
    axis = p.axis_of(x, axis)
    blocks = -(-x.shape[axis] // block_size)
    if block_size < 0 or parameter.shape != (*x.shape[:axis], blocks, *x.shape[axis + 1 :]):
        raise ShapeError(
            f"{parameter} lacks an element for each block of {block_size} along axis {axis} of {x}"
        )
    return p.gather(parameter, p.iota(x.shape[axis]) // block_size, axis)


def _per_line(parameter: Value, x: Value, axis: int) -> Value:
    """One value for all of some matrices, or for each row (axis -2) or column (-1)."""
    if parameter.ndim <= 1:
        return _spread(parameter, x, axis)
    is_constant_along_lines = parameter.shape[-3 - axis] == 1
    if not is_constant_along_lines or p.broadcast_shapes(parameter.shape, x.shape) != x.shape:
        line = "row" if axis == -2 else "column"
        raise ShapeError(f"{parameter} does not have one element for each {line} of {x}")
    return parameter


def _quantized(steps: Value, zero_point: Value) -> Value:
    """Rounds halves to even. The cast saturates."""
    p.require_dtype(zero_point, _QUANTIZED, "integers of 8 to 32 bits to quantize to")
    return (p.widened(p.rint(steps)) + zero_point).astype(zero_point.dtype)


def _centred(x: Value, zero_point: Value | None) -> Value:
    p.require_dtype(x, {INT8, UINT8}, "8-bit integers")
    return x.astype(FLOAT64) if zero_point is None else x.astype(FLOAT64) - zero_point


def _accumulated(total: Value) -> Value:
    """As a 32-bit accumulator has it. A convolution by FFT may be off by a rounding error."""
    return p.rint(total).astype(INT64).astype(INT32)


def _requantized(total: Value, a: Value, b: Value, y_scale: Value, y_zero_point: Value) -> Value:
    factor = p.widened(a) * b / scalar(y_scale, "y_scale")
    return _quantized(total.astype(FLOAT64) * factor, scalar(y_zero_point, "y_zero_point"))


@operator("onnx", "QuantizeLinear")
def quantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: _DtypeOrUnset = 0,
    precision: _DtypeOrUnset = 0,
    saturate: bool = True,  # concerns only float8
) -> Value:
    """`round(x / scale) + zero_point`, saturated, in the dtype of the zero point or else uint8."""
    if zero_point is None:
        zero_point = p.full((), 0, UINT8 if output_dtype == 0 else output_dtype)
    elif output_dtype not in (0, zero_point.dtype):
        raise DtypeError(f"output_dtype is {output_dtype}, and the zero point is {zero_point}")
    if precision != 0:
        x, scale = x.astype(precision), scale.astype(precision)
    steps = x / _spread(scale, x, axis, block_size)
    return _quantized(steps, _spread(zero_point, x, axis, block_size))


@operator("onnx", "DequantizeLinear")
def dequantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: _DtypeOrUnset = 0,
) -> Value:
    """`(x - zero_point) * scale`, in the dtype of the scale."""
    p.require_dtype(x, _QUANTIZED, "integers of 8 to 32 bits")
    p.require_dtype(scale, FLOATS, "floats for the scale")
    steps = x if zero_point is None else x.astype(INT64) - _spread(zero_point, x, axis, block_size)
    y = p.widened(steps) * _spread(scale, x, axis, block_size)
    return y.astype(scale.dtype if output_dtype == 0 else output_dtype)


@operator("onnx", "MatMulInteger")
def mat_mul_integer(
    a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None
) -> Value:
    """`(a - a_zero_point) @ (b - b_zero_point)`, in int32."""
    left = _centred(a, None if a_zero_point is None else _per_line(a_zero_point, a, -2))
    right = _centred(b, None if b_zero_point is None else _per_line(b_zero_point, b, -1))
    return _accumulated(left @ right)


@operator("onnx", "QLinearMatMul")
def q_linear_mat_mul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    """The quantized product of quantized matrices."""
    if min(a.ndim, b.ndim) < 2 and (a_scale.size, b_scale.size) != (1, 1):
        raise ShapeError(f"a product with a vector needs single scales: {a_scale} and {b_scale}")
    total = mat_mul_integer(a, b, a_zero_point, b_zero_point)
    scales = _per_line(a_scale, a, -2), _per_line(b_scale, b, -1)
    return _requantized(total, *scales, y_scale, y_zero_point)


@operator("onnx", "ConvInteger")
def conv_integer(
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Conv of `x - x_zero_point` with `w - w_zero_point`, in int32."""
    total = conv(
        _centred(x, None if x_zero_point is None else scalar(x_zero_point, "x_zero_point")),
        _centred(w, None if w_zero_point is None else _spread(w_zero_point, w, 0)),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _accumulated(total)


@operator("onnx", "QLinearConv")
def q_linear_conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """The quantized Conv of quantized tensors. The bias has the scale `x_scale * w_scale`."""
    total = conv_integer(
        *(x, w, x_zero_point, w_zero_point),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if bias is not None:
        total = total + f.per_channel(bias, total)
    scales = scalar(x_scale, "x_scale"), _spread(w_scale, total, 1)
    return _requantized(total, *scales, y_scale, y_zero_point)
