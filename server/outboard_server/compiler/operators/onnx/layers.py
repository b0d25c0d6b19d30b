"""Matrix products and convolutions."""

import math
from typing import Literal, TypeAlias

from outboard_kernels.dtypes import FLOAT64, FLOATS
from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import arranging, convolutions, interpolation, norms, reductions
from outboard_server.compiler.maths.pooling import Window
from outboard_server.compiler.operators.arguments import read_ints, require_rank, require_shape
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Value

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def sliding_window(
    x: Value, sizes: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad
) -> Window:
    window = Window.over(x, sizes, strides, dilations, pads if auto_pad == "NOTSET" else ())
    if auto_pad.startswith("SAME"):
        return window.padded_to_cover(x, extra_first=auto_pad == "SAME_LOWER")
    return window


@operator("onnx", "MatMul")
def mat_mul(a: Value, b: Value) -> Value:
    """`a @ b`, as in NumPy."""
    return a @ b


@operator("onnx", "Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    """`alpha * a @ b + beta * c` for a matrix `b`, with `a` and `b` perhaps transposed first."""
    require_rank(b, 2)
    product = arranging.transposed_if(transA, a) @ arranging.transposed_if(transB, b)
    addend = None if c is None or beta == 0 else _times(beta, c)
    return norms.affine(_times(alpha, product), None, addend).astype(product.dtype)


def _times(factor: float, x: Value) -> Value:
    if factor == 1:
        return x
    return factor * (p.widened(x) if x.dtype in FLOATS else x.astype(FLOAT64))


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
    sizes = convolutions.window_sizes(x, weight, kernel_shape)
    window = sliding_window(x, sizes, strides, dilations, pads, auto_pad)
    return convolutions.add_bias(convolutions.convolve(x, weight, window, group), bias)


@operator("onnx", "ConvTranspose")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """The adjoint of Conv, with a weight of (channels, filters / group, *window)."""
    sizes = convolutions.window_sizes(x, weight, kernel_shape)
    is_explicit = auto_pad == "NOTSET" and not output_shape
    window = Window.over(x, sizes, strides, dilations, pads if is_explicit else ())
    window = convolutions.extended(window, output_padding, "output_padding")
    if len(output_shape) == x.ndim:
        output_shape = output_shape[2:]
    if auto_pad.startswith("SAME") and not output_shape:
        output_shape = tuple(n * s for n, s in zip(x.shape[2:], window.strides, strict=True))
    if output_shape:
        window = _cropping_to(output_shape, x, window, extra_first=auto_pad != "SAME_UPPER")
    return convolutions.add_bias(convolutions.convolve_transposed(x, weight, window, group), bias)


def _cropping_to(space: Ints, x: Value, window: Window, extra_first: bool) -> Window:
    """Pad the window to yield `space`: crop an excess at both ends, or extend the far end."""
    p.check_window(len(window.sizes), output_shape=space)
    padding = []
    whole = convolutions.reach(x, window)
    for extent, wanted, (_, after) in zip(whole, space, window.padding, strict=True):
        before = max(0, (extent - after - wanted + extra_first) // 2)
        padding.append((before, extent - before - wanted))
    return window._replace(padding=tuple(padding))


@operator("onnx", "DeformConv")
def deform_conv(
    x: Value,
    weight: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """A convolution whose every tap is moved by `offset`, interpolated, and scaled by `mask`."""
    sizes = convolutions.window_sizes(x, weight, kernel_shape)
    window = Window.over(x, sizes, strides, dilations, pads)
    (batch, channels, *space), filters, rank = x.shape, weight.shape[0], len(sizes)
    if group < 1 or filters % group or channels != weight.shape[1] * group:
        raise ShapeError(f"cannot convolve {x} with {weight} in {group} group(s)")
    if offset_group < 1 or channels % offset_group:
        raise ShapeError(f"cannot divide the channels of {x} into {offset_group} offset groups")
    positions, count = window.positions(x), math.prod(sizes)
    require_shape(offset, (batch, offset_group * count * rank, *positions), "the offsets")

    # Each offset group is an image of its own, sampled on the axes (image, *sizes, *positions).
    images = x.reshape(batch * offset_group, channels // offset_group, *space)
    grid = (images.shape[0], *sizes, *positions)
    shifts = p.widened(offset).reshape(images.shape[0], count, rank, math.prod(positions))
    taps = []
    for axis, shift in enumerate(p.split(shifts, [1] * rank, 2)):
        shift = p.reshape(shift, grid)
        start = reductions.positions_along(shift, 1 + rank + axis) * window.strides[axis]
        within = reductions.positions_along(shift, 1 + axis) * window.dilations[axis]
        position = (start + within - window.padding[axis][0]).astype(shift.dtype) + shift
        around = interpolation.taps_around(position, interpolation.LINEAR)
        taps.append([tap.only_within(space[axis]) for tap in around])
    samples = interpolation.interpolate(images, reductions.positions_along(shift, 0), taps)
    if mask is not None:
        require_shape(mask, (batch, offset_group * count, *positions), "the mask")
        samples = samples * mask.reshape(*grid, 1)

    depth = weight.shape[1] * count
    columns = p.moveaxis(samples, -1, 1).reshape(batch, group, depth, math.prod(positions))
    y = weight.reshape(group, filters // group, depth) @ columns
    y = convolutions.add_bias(y.reshape(batch, filters, *positions), bias)
    return y.astype(p.floating(x).dtype)


@operator("onnx", "Col2Im")
def col_2_im(
    columns: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Adds up overlapping blocks, given as (batch, channels * block size, blocks), into images."""
    require_rank(columns, 3)
    space, sizes = read_ints(image_shape, "image_shape"), read_ints(block_shape, "block_shape")
    plane = p.full((1, 1, *space), 0, columns.dtype)
    window = Window.over(plane, sizes, strides, dilations, pads)
    (batch, depth, blocks), positions = columns.shape, window.positions(plane)
    channels, leftover = divmod(depth, math.prod(sizes))
    if leftover or blocks != math.prod(positions):
        raise ShapeError(f"{columns} does not hold {list(positions)} blocks of {list(sizes)}")
    taps = columns.reshape(batch, channels, *sizes, *positions)
    taps = p.moveaxis(taps, (0, 1), (len(sizes), len(sizes) + 1))
    padded = p.pad(plane, window.padding).shape[2:]
    shape = p.checked_spec(taps.dtype, (batch, channels, *padded)).shape
    steps = window.capped(padded)
    images = p.overlap_add(taps, shape, steps.strides, steps.dilations)
    return p.pad(images, [(-before, -after) for before, after in window.padding])
