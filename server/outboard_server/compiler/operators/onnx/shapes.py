"""Operators that count, measure or rearrange elements."""

import math
from typing import Literal

from outboard_kernels.dtypes import FLOAT64, FLOATS, INT64
from outboard_protocol import limits
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import arranging, indexing
from outboard_server.compiler.operators.arguments import read_ints, require_rank, scalar
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Operand, Value

# ONNX Runtime takes these ends of a Slice for the end of the axis, in either direction.
_AS_FAR_AS_POSSIBLE = (2**31 - 1, 2**63 - 1)


@operator("onnx", "Range")
def arange(start: Operand, limit: Operand, delta: Operand, *, stash_type: int = 1) -> Value:
    """start, start + delta, and so on, short of the limit. Each is computed in 64 bits."""
    bounds = [scalar(p.as_value(bound), "a bound") for bound in (start, limit, delta)]
    dtype = p.promote(*bounds)[0].dtype
    first, last, step = (bound.read_numbers()[0] for bound in bounds)
    if step == 0 or not abs((last - first) / step) < math.inf:
        raise InvalidArgumentError(f"cannot count from {first} to {last} in steps of {step}")
    count = math.ceil((last - first) / step) if dtype in FLOATS else -((first - last) // step)
    exact = FLOAT64 if dtype in FLOATS else INT64
    steps = p.iota(max(0, count), exact) * bounds[2].astype(exact)
    return (bounds[0].astype(exact) + steps).astype(dtype)


@operator("onnx", "Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    """The extents of the axes from `start` to `end`."""
    return p.constant(x.shape[start:end], INT64)


@operator("onnx", "Reshape")
def reshape(x: Value, shape: Value, *, allowzero: bool = False) -> Value:
    """`x` in a new shape, where one extent may be -1. Unless `allowzero`, 0 keeps an extent."""
    extents = read_ints(shape, "the shape")
    if not allowzero:
        if 0 in extents[x.ndim :]:
            raise ShapeError(f"a 0 in {list(extents)} has no axis of {x} to copy")
        extents = tuple(extent or x.shape[axis] for axis, extent in enumerate(extents))
    return p.reshape(x, extents)


@operator("onnx", "Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    """Reorders the axes; by default, reverses them."""
    return p.transpose(x, range(x.ndim)[::-1] if perm is None else perm)


@operator("onnx", "Squeeze")
def squeeze(x: Value, axes: Value | None = None) -> Value:
    """Drops axes of extent 1; by default, all of them."""
    return p.squeeze(x, None if axes is None else read_ints(axes, "the axes"))


@operator("onnx", "Squeeze@12")
def squeeze_12(x: Value, *, axes: Ints = ()) -> Value:
    """Squeeze, with the axes as an attribute."""
    return p.squeeze(x, axes or None)


@operator("onnx", "Unsqueeze")
def unsqueeze(x: Value, axes: Value) -> Value:
    """Inserts axes of extent 1 at these positions of the result."""
    return p.expand_dims(x, read_ints(axes, "the axes"))


@operator("onnx", "Unsqueeze@12")
def unsqueeze_12(x: Value, *, axes: Ints) -> Value:
    """Unsqueeze, with the axes as an attribute."""
    return p.expand_dims(x, axes)


@operator("onnx", "Expand")
def expand(x: Value, shape: Value) -> Value:
    """Broadcasts `x` and the shape against each other."""
    extents = read_ints(shape, "the shape")
    return p.broadcast_to(x, p.broadcast_shapes(x.shape, extents) or extents)


@operator("onnx", "Tile")
def tile(x: Value, repeats: Value) -> Value:
    """Repeats the whole of `x`, a number of times for each axis."""
    return arranging.tile(x, read_ints(repeats, "the repeats"))


@operator("onnx", "Concat")
def concat(*parts: Value, axis: int, skips_empty: bool = False) -> Value:
    """Joins tensors along an axis. With `skips_empty`, one of no elements may have any shape."""
    if skips_empty and any(part.size for part in parts):
        parts = tuple(part for part in parts if part.size)
    return p.concatenate(parts, axis)


@operator("onnx", "Split")
def split(
    x: Value,
    sizes: Value | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> list[Value]:
    """Cuts an axis into parts of the given sizes, or into equal ones with a shorter last."""
    if sizes is not None and sizes.size:
        return p.split(x, read_ints(sizes, "the sizes", limits.MAX_GRAPH_NODES), axis)
    if output_count < 1 or num_outputs not in (None, output_count):
        raise InvalidArgumentError(f"num_outputs is {num_outputs}, with {output_count} outputs")
    extent = x.shape[p.axis_of(x, axis)]
    size = -(-extent // output_count)
    return p.split(x, [*[size] * (output_count - 1), extent - size * (output_count - 1)], axis)


@operator("onnx", "Split@12")
def split_12(x: Value, *, split: Ints = (), axis: int = 0, output_count: int) -> list[Value]:
    """Split, with the sizes as an attribute. Without them, the parts are equal."""
    return p.split(x, split, axis) if split else arranging.split_evenly(x, output_count, axis)


@operator("onnx", "Slice")
def slice_of(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    """Every step-th element from a start to short of an end; by default, on the first axes."""
    return _slice(
        x,
        read_ints(starts, "the starts"),
        read_ints(ends, "the ends"),
        None if axes is None else read_ints(axes, "the axes"),
        None if steps is None else read_ints(steps, "the steps"),
    )


@operator("onnx", "Slice@9")
def slice_9(x: Value, *, starts: Ints, ends: Ints, axes: Ints | None = None) -> Value:
    """Slice, with attributes for its bounds and no steps."""
    return _slice(x, starts, ends, axes, None)


def _slice(x: Value, starts: Ints, ends: Ints, axes: Ints | None, steps: Ints | None) -> Value:
    axes = p.axes_of(x, range(len(starts)) if axes is None else axes)
    steps = (1,) * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ShapeError(
            f"needs as many of each, and got the starts {list(starts)}, the ends {list(ends)}, "
            f"the axes {list(axes)} and the steps {list(steps)}"
        )
    slices = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and end in _AS_FAR_AS_POSSIBLE:
            end = -x.shape[axis] - 1
        # Going backwards from before the first element, Python takes nothing and ONNX takes it.
        slices[axis] = slice(max(start, -x.shape[axis]), end, step)
    return p.sliced(x, slices)


@operator("onnx", "Pad")
def pad(
    x: Value,
    pads: Value,
    constant_value: Operand | None = None,
    axes: Value | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Value:
    """Pads the axes. `pads` has all the widths before, then all after. A negative one crops."""
    padded = p.axes_of(x, None if axes is None else read_ints(axes, "the axes"))
    amounts = read_ints(pads, "the widths")
    if len(amounts) != 2 * len(padded):
        raise ShapeError(
            f"{len(padded)} axes of {x} need twice as many widths, not {list(amounts)}"
        )
    by_axis = {axis: (amounts[k], amounts[k + len(padded)]) for k, axis in enumerate(padded)}
    widths = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    if mode == "constant":
        return p.pad(x, widths, 0 if constant_value is None else constant_value)
    return indexing.pad_with_copies(x, widths, mode)


@operator("onnx", "Pad@10")
def pad_10(
    x: Value,
    *,
    pads: Ints,
    value: float = 0.0,
    mode: Literal["constant", "edge", "reflect"] = "constant",
) -> Value:
    """Pad, with the widths and the value as attributes."""
    return pad(x, p.constant(pads, INT64), value, mode=mode)


@operator("onnx", "CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: Ints | None = None) -> Value:
    """Crops axes to these extents, or pads them with zeros, at both ends. The far end gets more."""
    changed, extents = p.axes_of(x, axes), read_ints(shape, "the shape")
    if len(extents) != len(changed) or min(extents, default=0) < 0:
        raise ShapeError(f"the axes {list(changed)} of {x} cannot have the shape {list(extents)}")
    widths = [(0, 0)] * x.ndim
    for axis, extent in zip(changed, extents, strict=True):
        growth = extent - x.shape[axis]
        before = growth // 2 if growth > 0 else -(-growth // 2)
        widths[axis] = before, growth - before
    return p.pad(x, widths)


@operator("onnx", "DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    """Spreads channels over square blocks. With "CRD", a block's channels are adjacent."""
    require_rank(x, 4)
    batch, channels, height, width = x.shape
    if blocksize < 1 or channels % blocksize**2:
        raise ShapeError(f"the channels of {x} do not fill blocks of size {blocksize}")
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    if mode == "DCR":
        spread = x.reshape(batch, *block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        spread = x.reshape(batch, depth, *block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return spread.reshape(batch, depth, height * blocksize, width * blocksize)


@operator("onnx", "SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    """The opposite of DepthToSpace."""
    require_rank(x, 4)
    batch, depth, height, width = x.shape
    if blocksize < 1 or height % blocksize or width % blocksize:
        raise ShapeError(f"the images of {x} do not divide into blocks of size {blocksize}")
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, depth, rows, blocksize, columns, blocksize)
    stacked = p.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return indexing.merge_axes(stacked, 1, 4)
