"""Matrix products, convolutions and pooling, fused with an activation or in another layout."""

from collections.abc import Callable
from typing import TypedDict, Unpack

from outboard_protocol.errors import InvalidArgumentError, ShapeError, quoted
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, arranging
from outboard_server.compiler.operators.arguments import require_same_shape
from outboard_server.compiler.operators.microsoft.activations import fast_gelu
from outboard_server.compiler.operators.onnx.layers import AutoPad, conv, gemm
from outboard_server.compiler.operators.onnx.pooling import max_pool
from outboard_server.compiler.operators.registry import Floats, Ints, operator
from outboard_server.compiler.primitives import Value

# Each name maps to its function, and to how many numbers that takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], int]] = {
    "": (lambda x: x, 0),
    "Relu": (p.relu, 0),
    "Tanh": (p.tanh, 0),
    "Sigmoid": (p.sigmoid, 0),
    "Softplus": (activations.softplus, 0),
    "Softsign": (activations.softsign, 0),
    "HardSwish": (activations.hard_swish, 0),
    "Elu": (activations.elu, 1),
    "LeakyRelu": (activations.leaky_relu, 1),
    "ThresholdedRelu": (activations.thresholded_relu, 1),
    "Clip": (activations.clip, 2),
    "HardSigmoid": (activations.hard_sigmoid, 2),
    "Selu": (activations.selu, 2),
}


class Sliding(TypedDict, total=False):
    """How a window moves, for a convolution or for pooling."""

    auto_pad: AutoPad
    dilations: Ints
    pads: Ints
    strides: Ints


class Convolving(Sliding, total=False):
    group: int
    kernel_shape: Ints


def channels_first(x: Value, is_needed: bool = True) -> Value:
    return p.moveaxis(x, -1, 1) if is_needed else x


def channels_to_end(x: Value, is_needed: bool = True) -> Value:
    return p.moveaxis(x, 1, -1) if is_needed else x


def _activated(x: Value, name: str, numbers: Floats) -> Value:
    if name not in _ACTIVATIONS:
        known = ", ".join(filter(None, _ACTIVATIONS))
        raise InvalidArgumentError(f"there is no activation {quoted(name)}; use {known}")
    function, count = _ACTIVATIONS[name]
    if len(numbers) < count:
        raise InvalidArgumentError(f"{name} needs {count} parameter(s), and got {len(numbers)}")
    return function(x, *numbers[:count])


@operator("microsoft", "FusedMatMul", "TransposeMatMul")
def fused_mat_mul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Value:
    """`alpha * a @ b`. `transBatch` first makes an operand's first axis its second to last."""
    if (transBatchA or transBatchB) and not 3 <= a.ndim == b.ndim:
        raise ShapeError(f"transBatch needs equal ranks of 3 or more, and got {a} and {b}")
    a = arranging.transposed_if(transA, p.moveaxis(a, 0, -2) if transBatchA else a)
    b = arranging.transposed_if(transB, p.moveaxis(b, 0, -2) if transBatchB else b)
    return a @ b if alpha == 1 else alpha * (a @ b)


@operator("microsoft", "FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    """Gemm, and then the activation of that name."""
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = activation_alpha, activation_beta, activation_gamma
    return _activated(y, activation, tuple(number for number in given if number is not None))


@operator("microsoft", "GemmFastGelu")
def gemm_fast_gelu(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """FastGelu of `x @ weight + bias`."""
    return fast_gelu(x @ weight, bias)


@operator("microsoft", "FusedConv")
def fused_conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    **window: Unpack[Convolving],
) -> Value:
    """Conv plus `addend`, and then the activation of that name."""
    y = conv(x, weight, bias, **window)
    if addend is not None:
        require_same_shape(y, addend)
        y = y + addend
    return _activated(y, activation, activation_params)


@operator("microsoft", "NhwcConv")
def nhwc_conv(
    x: Value, weight: Value, bias: Value | None = None, **window: Unpack[Convolving]
) -> Value:
    """Conv, where the input, the weight and the result have their channels last."""
    return channels_to_end(conv(channels_first(x), channels_first(weight), bias, **window))


@operator("microsoft", "NhwcMaxPool")
def nhwc_max_pool(
    x: Value, *, kernel_shape: Ints, ceil_mode: bool = False, **window: Unpack[Sliding]
) -> Value:
    """MaxPool with the channels last."""
    (y,) = max_pool(
        channels_first(x), kernel_shape=kernel_shape, ceil_mode=ceil_mode, output_count=1, **window
    )
    return channels_to_end(y)
