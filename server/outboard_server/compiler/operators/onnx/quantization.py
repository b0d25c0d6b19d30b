"""Operators on quantised tensors, whose integers stand for `(integer - zero_point) * scale`.

Their products are taken in float64, which is exact for them and has the vendors' kernels.

Integers carry no gradient. So in a run that differentiates, an operator with `straight_through`
takes and returns floats that hold the same integers, and its gradient passes through the rounding.
"""

from typing import Literal, TypeAlias

import numpy as np

from outboard_kernels.dtypes import FLOAT32, FLOAT64, FLOATS, INT8, INT32, INT64, INTEGERS, UINT8
from outboard_kernels.packing import Packing
from outboard_protocol.errors import DtypeError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import norms, packed
from outboard_server.compiler.operators.arguments import scalar
from outboard_server.compiler.operators.onnx.layers import AutoPad, conv
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.scope import Scope

_DtypeOrUnset: TypeAlias = Literal[0] | np.dtype
_QUANTIZED = frozenset(dtype for dtype in INTEGERS if dtype.itemsize <= 4)


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Broadcast a parameter that is for all of `x`, for each index on `axis` or for each block."""
    if parameter.size == 1 and (parameter.ndim <= 1 or not block_size):
        return parameter.reshape()
    if not block_size:
        return norms.per_channel(parameter, x, axis)
    axis = p.axis_of(x, axis)
    blocks = -(-x.shape[axis] // block_size)
    if block_size < 0 or parameter.shape != (*x.shape[:axis], blocks, *x.shape[axis + 1 :]):
        raise ShapeError(
            f"{parameter} lacks an element for each block of {block_size} along axis {axis} of {x}"
        )
    return p.gather(parameter, p.iota(x.shape[axis]) // block_size, axis)


def _per_line(parameter: Value, x: Value, axis: int) -> Value:
    """Broadcast a parameter that is for whole matrices, each row (axis -2) or each column (-1)."""
    if parameter.ndim <= 1:
        return _spread(parameter, x, axis)
    is_constant_along_lines = parameter.shape[-3 - axis] == 1
    if not is_constant_along_lines or p.broadcast_shapes(parameter.shape, x.shape) != x.shape:
        line = "row" if axis == -2 else "column"
        raise ShapeError(f"{parameter} does not have one element for each {line} of {x}")
    return parameter


def _with_gradient_of(smooth: Value, integers: Value) -> Value:
    """Return the integers as floats whose gradient flows to `smooth`."""
    exact = integers.astype(FLOAT64 if integers.dtype.itemsize > 2 else smooth.dtype)
    return exact + (smooth - p.stop_gradient(smooth))


def _quantized(steps: Value, zero_point: Value, as_floats: bool) -> Value:
    """Quantise, rounding halves to even. The cast saturates, and what saturates has no gradient."""
    p.require_dtype(zero_point, _QUANTIZED, "integers of 8 to 32 bits to quantize to")
    rounded = p.widened(p.rint(steps)) + zero_point
    integers = rounded.astype(zero_point.dtype)
    if not as_floats:
        return integers
    fits = p.equal(integers.astype(rounded.dtype), rounded)
    return _with_gradient_of(p.where(fits, p.widened(steps), 0), integers)


def _centred(x: Value, zero_point: Value | None, may_be_floats: bool) -> Value:
    if not (may_be_floats and x.dtype in FLOATS):
        p.require_dtype(x, {INT8, UINT8}, "8-bit integers")
    return x.astype(FLOAT64) if zero_point is None else x.astype(FLOAT64) - zero_point


def _centred_matrix(x: Value, zero_point: Value | None) -> Value:
    """Centre the columns of a matrix of bytes, so that a product converts it piece by piece."""
    rows, columns = x.shape
    tables = [p.full((1, columns), 1, FLOAT64)]
    if zero_point is not None:
        tables.append(p.broadcast_to(zero_point.astype(FLOAT64), (1, columns)))
    packing = Packing(x.shape, (max(1, rows), 1), 8, x.dtype == INT8, 0)
    return p.dequantize([x, *tables], packing, FLOAT64)


def _accumulated(total: Value, as_floats: bool) -> Value:
    """Round a total as an int32 accumulator holds it. A convolution by FFT may be a little off."""
    integers = p.rint(total).astype(INT64).astype(INT32)
    return _with_gradient_of(total, integers) if as_floats else integers


def _requantized(
    total: Value, a: Value, b: Value, y_scale: Value, y_zero_point: Value, as_floats: bool
) -> Value:
    factor = p.widened(a) * b / scalar(y_scale, "y_scale")
    zero_point = scalar(y_zero_point, "y_zero_point")
    return _quantized(total.astype(FLOAT64) * factor, zero_point, as_floats)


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
    saturate: bool = True,  # This concerns only float8.
    straight_through: bool = False,
    scope: Scope,
) -> Value:
    """`round(x / scale) + zero_point`, saturated, in the dtype of the zero point or else uint8."""
    if zero_point is None:
        zero_point = p.full((), 0, UINT8 if output_dtype == 0 else output_dtype)
    elif output_dtype not in (0, zero_point.dtype):
        raise DtypeError(f"output_dtype is {output_dtype}, and the zero point is {zero_point}")
    if precision != 0:
        x, scale = x.astype(precision), scale.astype(precision)
    steps = x / _spread(scale, x, axis, block_size)
    return _quantized(
        steps, _spread(zero_point, x, axis, block_size), straight_through and scope.differentiates
    )


def dynamic_grid(x: Value, axes: p.Axes) -> tuple[Value, Value]:
    """Return the scale and the zero point, as floats, for the range of `x` over these axes."""
    observed = p.stop_gradient(x)
    low = p.minimum(observed.min(axes, keepdims=True), 0)
    high = p.maximum(observed.max(axes, keepdims=True), 0)
    scale = p.where(p.equal(low, high), 1, (high - low) / 255)
    return scale, p.rint(-low / scale)


@operator("onnx", "DynamicQuantizeLinear")
def dynamic_quantize_linear(
    x: Value, *, straight_through: bool = False, scope: Scope
) -> tuple[Value, Value, Value]:
    """`x` as uint8, and the scale and zero point that spread its range and 0 over 256 steps."""
    p.require_dtype(x, FLOATS, "floats")
    scale, zero_point = (part.reshape() for part in dynamic_grid(x, None))
    zero_point = zero_point.astype(UINT8)
    y = _quantized(x / scale, zero_point, as_floats=False)
    if straight_through and scope.differentiates:  # No element saturates, so all get gradients.
        y = _with_gradient_of(p.widened(x / scale), y)
    return y, scale, zero_point


@operator("onnx", "DequantizeLinear")
def dequantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: _DtypeOrUnset = 0,
    straight_through: bool = False,
    packed_length: int | None = None,
    packed_signed: bool = False,
) -> Value:
    """`(x - zero_point) * scale`, in the dtype of the scale.

    `packed_length` says that `x` is of int4 or uint4, with that length on its last axis.
    """
    dtype = scale.dtype if output_dtype == 0 else output_dtype
    if packed_length is not None:
        codes = packed.Codes(4, packed_signed)
        return packed.dequantize(
            x, scale, zero_point, codes, packed_length, axis, block_size, dtype
        )
    is_floats = straight_through and x.dtype in FLOATS
    if not is_floats:
        p.require_dtype(x, _QUANTIZED, "integers of 8 to 32 bits")
    p.require_dtype(scale, FLOATS, "floats for the scale")
    steps = x
    if zero_point is not None:
        steps = (x if is_floats else x.astype(INT64)) - _spread(zero_point, x, axis, block_size)
    if is_floats:  # Integers would become float32 too, so the result is the same.
        steps = steps.astype(FLOAT32)
    y = p.widened(steps) * _spread(scale, x, axis, block_size)
    return y.astype(dtype)


@operator("onnx", "MatMulInteger")
def mat_mul_integer(
    a: Value,
    b: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    *,
    straight_through: bool = False,
    scope: Scope,
) -> Value:
    """`(a - a_zero_point) @ (b - b_zero_point)`, in int32."""
    as_floats = straight_through and scope.differentiates
    left = _centred(a, None if a_zero_point is None else _per_line(a_zero_point, a, -2), as_floats)
    centre = None if b_zero_point is None else _per_line(b_zero_point, b, -1)
    is_matrix = b.ndim == 2 and b.dtype in (INT8, UINT8)
    right = _centred_matrix(b, centre) if is_matrix else _centred(b, centre, as_floats)
    return _accumulated(left @ right, as_floats)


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
    *,
    straight_through: bool = False,
    scope: Scope,
) -> Value:
    """The quantized product of quantized matrices."""
    if min(a.ndim, b.ndim) < 2 and (a_scale.size, b_scale.size) != (1, 1):
        raise ShapeError(f"a product with a vector needs single scales: {a_scale} and {b_scale}")
    total = mat_mul_integer(
        a, b, a_zero_point, b_zero_point, straight_through=straight_through, scope=scope
    )
    scales = _per_line(a_scale, a, -2), _per_line(b_scale, b, -1)
    return _requantized(total, *scales, y_scale, y_zero_point, as_floats=total.dtype in FLOATS)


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
    straight_through: bool = False,
    scope: Scope,
) -> Value:
    """Conv of `x - x_zero_point` with `w - w_zero_point`, in int32."""
    as_floats = straight_through and scope.differentiates
    total = conv(
        _centred(
            x, None if x_zero_point is None else scalar(x_zero_point, "x_zero_point"), as_floats
        ),
        _centred(w, None if w_zero_point is None else _spread(w_zero_point, w, 0), as_floats),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _accumulated(total, as_floats)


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
    straight_through: bool = False,
    scope: Scope,
) -> Value:
    """The quantized Conv of quantized tensors. The bias has the scale `x_scale * w_scale`."""
    total = conv_integer(
        x,
        w,
        x_zero_point,
        w_zero_point,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
        straight_through=straight_through,
        scope=scope,
    )
    if bias is not None:
        total = total + norms.per_channel(bias, total)
    scales = scalar(x_scale, "x_scale"), _spread(w_scale, total, 1)
    return _requantized(total, *scales, y_scale, y_zero_point, as_floats=total.dtype in FLOATS)
