"""Convolution and pooling, over 1 to 3 spatial axes."""

from typing import Literal, Unpack

from outboard_protocol.errors import InvalidArgumentError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import convolutions, pooling
from outboard_server.compiler.maths.pooling import Window
from outboard_server.compiler.operators.caffe2.windows import (
    CAFFE_LEGACY_POOLING,
    Order,
    WindowArguments,
    channels_first,
    in_order,
    kernel_sizes,
    setting,
    sliding_window,
    stated_window,
)
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Value


class TransposedArguments(WindowArguments, total=False):
    adjs: Ints
    adj: int
    adj_h: int
    adj_w: int


def _with_ranks(name: str) -> list[str]:
    return [name, f"{name}1D", f"{name}2D", f"{name}3D"]


@operator("caffe2", *_with_ranks("Conv"))
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    order: Order = "NCHW",
    group: int = 1,
    activation: Literal["identity", "Relu"] = "identity",
    **given: Unpack[WindowArguments],
) -> Value:
    """Correlates `x` with filters in the same order."""
    x, weight = channels_first(x, order), channels_first(weight, order)
    sizes = convolutions.window_sizes(x, weight, kernel_sizes(x, given))
    y = convolutions.convolve(x, weight, sliding_window(x, sizes, given), group)
    y = convolutions.add_bias(y, bias)
    return in_order(p.relu(y) if activation == "Relu" else y, order)


@operator("caffe2", "ConvTranspose")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    order: Order = "NCHW",
    group: int = 1,
    **given: Unpack[TransposedArguments],
) -> Value:
    """The adjoint of Conv. `adj` lengthens the result, and `legacy_pad` means no padding."""
    x, weight = channels_first(x, order), channels_first(weight, order)
    window = stated_window(x, convolutions.window_sizes(x, weight, kernel_sizes(x, given)), given)
    if max(window.dilations) > 1 or given.get("legacy_pad") == CAFFE_LEGACY_POOLING:
        raise InvalidArgumentError("supports neither dilation nor CAFFE_LEGACY_POOLING")
    window = convolutions.extended(window, setting(given, "adj", x.ndim - 2), "adj")
    y = convolutions.convolve_transposed(x, weight, window, group)
    return in_order(convolutions.add_bias(y, bias), order)


def _pooling_window(x: Value, given: WindowArguments, whole: bool) -> Window:
    if not whole:
        return sliding_window(x, kernel_sizes(x, given), given)
    window = stated_window(x, x.shape[2:], given)
    if window != Window.over(x, window.sizes, (), (), ()):
        raise InvalidArgumentError("global_pooling cannot go with a pad, a stride or a dilation")
    return window


@operator("caffe2", *_with_ranks("MaxPool"))
def max_pool(
    x: Value,
    *,
    order: Order = "NCHW",
    global_pooling: bool = False,
    **given: Unpack[WindowArguments],
) -> Value:
    """The maximum of each window. Of equal maxima, the first takes the gradient."""
    x = channels_first(x, order)
    return in_order(pooling.max_pool(x, _pooling_window(x, given, global_pooling)), order)


@operator("caffe2", *_with_ranks("AveragePool"))
def average_pool(
    x: Value,
    *,
    order: Order = "NCHW",
    global_pooling: bool = False,
    count_include_pad: bool = False,
    **given: Unpack[WindowArguments],
) -> Value:
    """The mean of each window."""
    x = channels_first(x, order)
    window = _pooling_window(x, given, global_pooling)
    return in_order(pooling.average_pool(x, window, count_include_pad), order)


@operator("caffe2", "LpPool")
def lp_pool(
    x: Value,
    *,
    p: float = 2.0,
    order: Order = "NCHW",
    global_pooling: bool = False,
    **given: Unpack[WindowArguments],
) -> Value:
    """The p-norm of each window."""
    x = channels_first(x, order)
    return in_order(pooling.lp_pool(x, _pooling_window(x, given, global_pooling), p), order)
