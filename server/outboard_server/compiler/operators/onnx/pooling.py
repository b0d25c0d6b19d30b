"""Pooling over (batch, channels, *space)."""

import math

from outboard_kernels.dtypes import INT64
from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import convolutions, indexing, pooling, reductions
from outboard_server.compiler.maths.pooling import Window
from outboard_server.compiler.operators.arguments import read_ints, require_same_shape
from outboard_server.compiler.operators.onnx.layers import AutoPad, sliding_window
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Value


def _spatial_axes(x: Value) -> range:
    if x.ndim < 3:
        raise ShapeError(f"needs (batch, channels) and spatial axes, and got {x}")
    return range(2, x.ndim)


@operator("onnx", "MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: bool = False,
    strides: Ints = (),
    output_count: int,
) -> list[Value]:
    """The maximum of each window, and its index in flattened `x`. The first of equals counts.

    With `storage_order`, the indices run through the spatial axes in column-major order.
    """
    window = sliding_window(x, kernel_shape, strides, dilations, pads, auto_pad)
    window = window._replace(ceil_mode=ceil_mode)
    y = pooling.max_pool(x, window)
    if output_count == 1:
        return [y]
    within, space = pooling.max_pool_positions(x, window), x.shape[2:]
    if storage_order:
        within = indexing.ravel(indexing.unravel(within, space)[::-1], space[::-1])
    plane = reductions.positions_along(y, 0) * y.shape[1] + reductions.positions_along(y, 1)
    return [y, plane * math.prod(space) + within]


@operator("onnx", "MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Puts each element at its index in flattened zeros. Of two with one index, the last stays."""
    require_same_shape(x, indices)
    window = Window.of_rank(len(_spatial_axes(x)), kernel_shape, strides, (), pads)
    if output_shape is None:
        pairs = zip(convolutions.reach(x, window), window.padding, strict=True)
        shape = (*x.shape[:2], *(extent - sum(widths) for extent, widths in pairs))
    else:
        shape = read_ints(output_shape, "output_shape")
    if len(shape) != x.ndim or min(shape) < 0:
        raise ShapeError(f"cannot unpool {x} to {list(shape)}")
    size = p.checked_spec(x.dtype, shape).size
    targets = p.checked_indices(indices.reshape(x.size), size, wrap=False)
    # Sources count from 1, after a zero for the places that nothing goes to.
    sources = p.scatter(p.full((size,), 0, INT64), targets, p.iota(x.size) + 1, 0, "maximum")
    return p.reshape(p.gather(p.pad(x.reshape(x.size), [(1, 0)]), sources, 0), shape)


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
    window = sliding_window(x, kernel_shape, strides, dilations, pads, auto_pad)
    return pooling.average_pool(x, window._replace(ceil_mode=ceil_mode), count_include_pad)


@operator("onnx", "LpPool")
def lp_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    p: float = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """The p-norm of each window."""
    window = sliding_window(x, kernel_shape, strides, dilations, pads, auto_pad)
    return pooling.lp_pool(x, window._replace(ceil_mode=ceil_mode), p)


@operator("onnx", "GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    """The mean over the spatial axes, which are kept."""
    return x.mean(_spatial_axes(x), keepdims=True)


@operator("onnx", "GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    """The maximum over the spatial axes, which are kept. The first of equals takes the gradient."""
    return p.reduce_max(x, _spatial_axes(x), keepdims=True, ties="first")


@operator("onnx", "GlobalLpPool")
def global_lp_pool(x: Value, *, p: float = 2) -> Value:
    """The p-norm over the spatial axes, which are kept."""
    return pooling.lp_pool_over(x, _spatial_axes(x), p)
