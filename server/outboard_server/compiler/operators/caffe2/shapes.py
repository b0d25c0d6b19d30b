"""Operators that rearrange elements, whatever their values."""

from typing import Literal, Unpack

from outboard_kernels.dtypes import INT32, INT64
from outboard_protocol import limits
from outboard_protocol.errors import GraphError, InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import arranging, indexing
from outboard_server.compiler.operators.arguments import read_int, read_ints, require_rank
from outboard_server.compiler.operators.caffe2.windows import Order, PadArguments, setting
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Value


def _input_or_argument(tensor: Value | None, argument: Ints | None, name: str) -> Ints:
    if tensor is not None and argument is None:
        return read_ints(tensor, f"the {name}")
    if tensor is None and argument is not None:
        return argument
    raise GraphError(f"needs {name!r} either as an input or as an argument")


def _require_axes(x: Value, count: int) -> None:
    if x.ndim < count:
        raise ShapeError(f"needs a tensor of rank {count} or more, and got {x}")


@operator("caffe2", "Shape")
def shape_of(x: Value, *, axes: Ints = ()) -> Value:
    """The extents of the given axes; by default, of all."""
    return p.constant([x.shape[p.axis_of(x, axis)] for axis in axes] or x.shape, INT64)


@operator("caffe2", "Reshape")
def reshape(
    x: Value, new_shape: Value | None = None, *, shape: Ints | None = None
) -> tuple[Value, Value]:
    """The reshaped tensor and its old shape. -1 is inferred, and 0 copies, unless `x` is empty."""
    extents = list(_input_or_argument(new_shape, shape, "shape"))
    if x.size:
        extents[: x.ndim] = [new or old for new, old in zip(extents, x.shape, strict=False)]
    elif -1 in extents:
        extents[extents.index(-1)] = 0
    old_shape = p.constant(x.shape, INT64).astype(INT64 if new_shape is None else new_shape.dtype)
    return p.reshape(x, extents), old_shape


@operator("caffe2", "ResizeLike")
def resize_like(x: Value, like: Value) -> Value:
    """The elements of `x` in the shape of `like`."""
    return p.reshape(x, like.shape)


@operator("caffe2", "FlattenToVec")
def flatten_to_vector(x: Value) -> Value:
    """All elements along one axis."""
    return x.reshape(x.size)


@operator("caffe2", "MergeDim")
def merge_dim(x: Value) -> Value:
    """Merges the first two axes."""
    _require_axes(x, 2)
    return indexing.merge_axes(x, 0, 2)


@operator("caffe2", "PrependDim")
def prepend_dim(x: Value, *, dim_size: int) -> Value:
    """Splits the first axis in two, of which the first has the extent `dim_size`."""
    _require_axes(x, 1)
    if dim_size < 1 or x.shape[0] % dim_size:
        raise ShapeError(f"the first axis of {x} does not split into {dim_size} equal parts")
    return x.reshape(dim_size, x.shape[0] // dim_size, *x.shape[1:])


@operator("caffe2", "ExpandDims")
def expand_dims(x: Value, *, dims: Ints) -> Value:
    """Inserts axes of extent 1 at these positions of the result. Repeated ones count once."""
    return p.expand_dims(x, sorted(set(dims)))


@operator("caffe2", "Squeeze")
def squeeze(x: Value, *, dims: Ints) -> Value:
    """Drops these axes, which must have extent 1. Repeated ones count once."""
    return p.squeeze(x, sorted(set(dims)))


@operator("caffe2", "Transpose")
def transpose(x: Value, *, axes: Ints = ()) -> Value:
    """Reorders the axes; by default, reverses them."""
    return p.transpose(x, axes or range(x.ndim)[::-1])


@operator("caffe2", "NCHW2NHWC")
def channels_last(x: Value) -> Value:
    """Moves the second axis to the end."""
    _require_axes(x, 3)
    return p.moveaxis(x, 1, -1)


@operator("caffe2", "NHWC2NCHW")
def channels_first(x: Value) -> Value:
    """Moves the last axis to second place."""
    _require_axes(x, 3)
    return p.moveaxis(x, -1, 1)


@operator("caffe2", "ChannelShuffle")
def channel_shuffle(x: Value, *, group: int = 1, order: Order = "NCHW", kernel: int = 1) -> Value:
    """Interleaves equal groups of channels. Older nets carry a `kernel`, which means nothing."""
    _require_axes(x, 2)
    axis = 1 if order == "NCHW" else x.ndim - 1
    if group < 1 or x.shape[axis] % group:
        raise ShapeError(f"the channels of {x} do not split into {group} equal groups")
    grouped = x.reshape(*x.shape[:axis], group, x.shape[axis] // group, *x.shape[axis + 1 :])
    return p.reshape(p.moveaxis(grouped, axis, axis + 1), x.shape)


@operator("caffe2", "Expand")
def expand(x: Value, shape: Value) -> Value:
    """Broadcasts `x` and the shape against each other. An extent below 1 keeps that of `x`."""
    extents = tuple(max(1, extent) for extent in read_ints(shape, "the shape"))
    return p.broadcast_to(x, p.broadcast_shapes(x.shape, extents) or extents)


@operator("caffe2", "Tile")
def tile(
    x: Value,
    tiles_input: Value | None = None,
    axis_input: Value | None = None,
    *,
    tiles: int | None = None,
    axis: int | None = None,
    dynamic: bool = False,
) -> Value:
    """Repeats the whole of `x` along an axis. Inputs override arguments; `dynamic` is a hint."""
    tiles = tiles if tiles_input is None else read_int(tiles_input, "the tiles")
    axis = axis if axis_input is None else read_int(axis_input, "the axis")
    if tiles is None or axis is None:
        raise GraphError("needs 'tiles' and 'axis', as inputs or as arguments")
    tiled = p.axis_of(x, axis)
    return arranging.tile(x, [tiles if other == tiled else 1 for other in range(x.ndim)])


def _joined_axis(axis: int | None, add_axis: bool, order: Order) -> tuple[int, bool]:
    """Return the axis and `add_axis`. With no axis, Caffe2 takes the channels and adds none."""
    return (order.index("C"), False) if axis is None else (axis, add_axis)


@operator("caffe2", "Concat", "DepthConcat")
def concat(
    *parts: Value, axis: int | None = None, add_axis: bool = False, order: Order = "NCHW"
) -> tuple[Value, Value]:
    """Joins tensors along an axis, a new axis or the channels. Also returns each one's extent."""
    axis, add_axis = _joined_axis(axis, add_axis, order)
    if add_axis:
        parts = tuple(p.expand_dims(part, axis) for part in parts)
    return p.concatenate(parts, axis), p.constant([part.shape[axis] for part in parts], INT32)


@operator("caffe2", "Split", "DepthSplit")
def split(
    x: Value,
    sizes: Value | None = None,
    *,
    split: Ints = (),
    axis: int | None = None,
    add_axis: bool = False,
    order: Order = "NCHW",
    output_count: int,
) -> list[Value]:
    """The opposite of Concat. Without sizes, the parts are equal."""
    axis, add_axis = _joined_axis(axis, add_axis, order)
    if sizes is not None:
        if split:
            raise GraphError("takes 'split' either as an input or as an argument")
        split = read_ints(sizes, "the sizes", limits.MAX_GRAPH_NODES)
    if split and len(split) != output_count:
        raise InvalidArgumentError(f"got {len(split)} sizes for {output_count} outputs")
    parts = p.split(x, split, axis) if split else arranging.split_evenly(x, output_count, axis)
    return [p.squeeze(part, axis) for part in parts] if add_axis else parts


@operator("caffe2", "Slice")
def slice_of(
    x: Value,
    starts_input: Value | None = None,
    ends_input: Value | None = None,
    *,
    starts: Ints | None = None,
    ends: Ints | None = None,
) -> Value:
    """From a start to short of an end, on each of the first axes. -1 is the end of an axis."""
    starts = _input_or_argument(starts_input, starts, "starts")
    ends = _input_or_argument(ends_input, ends, "ends")
    refusal = ShapeError(f"cannot slice {x} from {list(starts)} to {list(ends)}")
    if not len(starts) == len(ends) <= x.ndim:
        raise refusal
    slices = []
    for extent, *bounds in zip(x.shape, starts, ends, strict=False):
        start, end = (extent + 1 + bound if bound < 0 else min(bound, extent) for bound in bounds)
        if extent and not 0 <= start <= end:
            raise refusal
        slices.append(slice(start, end))
    return p.sliced(x, slices)


@operator("caffe2", "PadImage")
def pad_image(
    x: Value,
    *,
    mode: Literal["constant", "reflect", "edge"] = "constant",
    value: float = 0.0,
    order: Order = "NCHW",
    kernel: int = 1,
    stride: Literal[1] = 1,
    dilation: Literal[1] = 1,
    legacy_pad: Literal[0] = 0,
    **given: Unpack[PadArguments],
) -> Value:
    """Adds rows and columns: `pads` is top, left, bottom, right. A negative width crops."""
    require_rank(x, 4)
    sides = setting(given, "pad", 4, sides="tlbr") or (0, 0, 0, 0)
    if len(sides) != 4:
        raise InvalidArgumentError(f"pads must be top, left, bottom and right, not {list(sides)}")
    top, left, bottom, right = sides
    widths = [(top, bottom), (left, right), *[(0, 0)] * (order == "NHWC")]
    if mode == "constant":
        return p.pad(x, widths, value)
    # Unlike ONNX, Caffe2 copies from the whole image, also from what the other side crops.
    grown = indexing.pad_with_copies(x, [(max(0, a), max(0, b)) for a, b in widths], mode)
    return p.pad(grown, [(min(0, a), min(0, b)) for a, b in widths])
