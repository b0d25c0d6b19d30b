"""Operators that make, rearrange or pick elements."""

import math
from typing import Literal

import numpy as np

from outboard import limits
from outboard.errors import InvalidArgumentError, ShapeError
from outboard_kernels.dtypes import FLOAT64, FLOATS, INT64
from outboard_server import functions as f
from outboard_server import primitives as p
from outboard_server.operators.arguments import read_ints, scalar
from outboard_server.operators.registry import Ints, operator
from outboard_server.primitives import Operand, Value


@operator("onnx", "Constant")
def constant(*, value: np.ndarray) -> Value:
    """A tensor that is part of the graph."""
    return p.constant(value)


@operator("onnx", "Range")
def arange(start: Operand, limit: Operand, delta: Operand) -> Value:
    """start, start + delta, and so on, short of the limit."""
    bounds = [scalar(p.as_value(bound), "a bound") for bound in (start, limit, delta)]
    dtype = p.promote(*bounds)[0].dtype
    first, last, step = (bound.read().item() for bound in bounds)
    if step == 0 or not math.isfinite((last - first) / step):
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
    """One extent may be -1. Unless `allowzero`, an extent of 0 keeps that of `x`."""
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


@operator("onnx", "Unsqueeze")
def unsqueeze(x: Value, axes: Value) -> Value:
    """Inserts axes of extent 1 at these positions of the result."""
    return p.expand_dims(x, read_ints(axes, "the axes"))


@operator("onnx", "Expand")
def expand(x: Value, shape: Value) -> Value:
    """Broadcasts `x` and the shape against each other."""
    extents = read_ints(shape, "the shape")
    return p.broadcast_to(x, p.broadcast_shapes(x.shape, extents) or extents)


@operator("onnx", "Concat")
def concat(*parts: Value, axis: int) -> Value:
    """Joins tensors along an axis."""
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
    if sizes is not None:
        return p.split(x, read_ints(sizes, "the sizes", limits.MAX_GRAPH_NODES), axis)
    if output_count < 1 or num_outputs not in (None, output_count):
        raise InvalidArgumentError(f"num_outputs is {num_outputs}, with {output_count} outputs")
    extent = x.shape[p.axis_of(x, axis)]
    size = -(-extent // output_count)
    return p.split(x, [*[size] * (output_count - 1), extent - size * (output_count - 1)], axis)


@operator("onnx", "Pad")
def pad(
    x: Value,
    pads: Value,
    constant_value: Operand | None = None,
    axes: Value | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Value:
    """`pads` has the widths before each of the axes, then those after. A negative one crops."""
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
    return f.pad_with_copies(x, widths, mode)


@operator("onnx", "Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    """`np.take`: the slices at these positions along an axis."""
    return f.take(x, indices, axis)


@operator("onnx", "GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    """`np.take_along_axis`, without broadcasting: one element for each index."""
    return f.take_along_axis(x, p.checked_indices(indices, x.shape[p.axis_of(x, axis)]), axis)
