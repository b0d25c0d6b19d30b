"""Products of quantised tensors. ONNX's quantised operators explain `straight_through`."""

from typing import Unpack

from outboard_kernels.dtypes import FLOAT32
from outboard_protocol.errors import InvalidArgumentError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import arranging, norms
from outboard_server.compiler.operators.arguments import require_rank, scalar
from outboard_server.compiler.operators.microsoft.activations import biased
from outboard_server.compiler.operators.microsoft.layers import (
    Convolving,
    channels_first,
    channels_to_end,
)
from outboard_server.compiler.operators.onnx import quantization
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.scope import Scope


@operator("microsoft", "MatMulIntegerToFloat")
def mat_mul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
    *,
    straight_through: bool = False,
    scope: Scope,
) -> Value:
    """MatMulInteger times both scales, plus the bias."""
    total = quantization.mat_mul_integer(
        a, b, a_zero_point, b_zero_point, straight_through=straight_through, scope=scope
    )
    y = norms.affine(total.astype(FLOAT32), p.widened(a_scale) * b_scale, None)
    return biased(y, bias).astype(p.floating(a_scale).dtype)


@operator("microsoft", "DynamicQuantizeMatMul")
def dynamic_quantize_mat_mul(
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
    *,
    scope: Scope,
) -> Value:
    """MatMulIntegerToFloat, after DynamicQuantizeLinear of the floats `a`."""
    a, a_scale, a_zero_point = quantization.dynamic_quantize_linear(
        a, straight_through=True, scope=scope
    )
    return mat_mul_integer_to_float(
        a, b, a_scale, b_scale, a_zero_point, b_zero_point, bias, straight_through=True, scope=scope
    )


@operator("microsoft", "QGemm")
def q_gemm(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    straight_through: bool = False,
    scope: Scope,
) -> Value:
    """Gemm of quantized matrices, where `c` has the product's scale. Floats without `y_scale`."""
    if (y_scale is None) != (y_zero_point is None):
        raise InvalidArgumentError("y_scale and y_zero_point must come together")
    require_rank(a, 2)
    require_rank(b, 2)
    a, b = arranging.transposed_if(transA, a), arranging.transposed_if(transB, b)
    total = quantization.mat_mul_integer(
        a, b, a_zero_point, b_zero_point, straight_through=straight_through, scope=scope
    )
    factor = alpha * scalar(a_scale, "a_scale") * b_scale
    y = norms.affine(norms.affine(total, None, c).astype(FLOAT32), factor, None)
    if y_scale is None:
        return y
    return quantization.quantize_linear(
        y, scalar(y_scale, "y_scale"), y_zero_point, straight_through=straight_through, scope=scope
    )


@operator("microsoft", "QLinearConv")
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
    channels_last: bool = False,
    straight_through: bool = False,
    scope: Scope,
    **window: Unpack[Convolving],
) -> Value:
    """ONNX's QLinearConv, where `x` and the result may have their channels last."""
    y = quantization.q_linear_conv(
        channels_first(x, channels_last),
        x_scale,
        x_zero_point,
        w,
        w_scale,
        w_zero_point,
        y_scale,
        y_zero_point,
        bias,
        straight_through=straight_through,
        scope=scope,
        **window,
    )
    return channels_to_end(y, channels_last)
