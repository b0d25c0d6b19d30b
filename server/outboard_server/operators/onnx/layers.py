"""Matrix products, convolution and pooling."""

from typing import Literal, TypeAlias

from outboard.errors import ShapeError
from outboard_server import functions as f
from outboard_server import primitives as p
from outboard_server.operators.registry import Ints, operator
from outboard_server.primitives import Value

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def _window(
    x: Value, sizes: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad
) -> f.Window:
    window = f.Window.over(x, sizes, strides, dilations, pads if auto_pad == "NOTSET" else ())
    if auto_pad.startswith("SAME"):
        return window.padded_to_cover(x, extra_first=auto_pad == "SAME_LOWER")
    return window


@operator("onnx", "MatMul")
def mat_mul(a: Value, b: Value) -> Value:
    """`a @ b`, as in NumPy."""
    return a @ b


@operator("onnx", "Conv")
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Correlates (batch, channels, *space) with (filters, channels / group, *window)."""
    if weight.ndim != x.ndim or kernel_shape not in ((), weight.shape[2:]):
        wanted = f" as a window of {list(kernel_shape)}" if kernel_shape else ""
        raise ShapeError(f"cannot convolve {x} with {weight}{wanted}")
    window = _window(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    y = p.conv(x, weight, window.strides, window.padding, window.dilations, group)
    return y if bias is None else y + f.per_channel(bias, y)


@operator("onnx", "MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """The maximum of each window. Of equal maxima, the first takes the gradient."""
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    return f.max_pool(x, window._replace(ceil_mode=ceil_mode))


@operator("onnx", "AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """The mean of each window."""
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    return f.average_pool(x, window._replace(ceil_mode=ceil_mode), count_include_pad)
