"""NumPy's indexing, and shape operators that work at any rank."""

import re

from outboard import limits
from outboard.errors import GraphError, LimitError, ShapeError, quoted
from outboard_server import functions as f
from outboard_server import primitives as p
from outboard_server.operators.registry import Ints, Texts, operator
from outboard_server.primitives import Value

_BOUND = r"(-?[0-9]{1,20})"
_SLICE = re.compile(f"{_BOUND}?:{_BOUND}?:{_BOUND}?")


@operator("outboard", "Index")
def index(x: Value, *tensors: Value, key: Texts) -> Value:
    """`x[key]`, as in NumPy. A part is "3", "1::2", "...", "None" or "tensor", the next input."""
    if len(key) > 2 * limits.MAX_RANK:
        raise LimitError(f"an index of {len(key)} parts is more than any tensor can take")
    if key.count("tensor") != len(tensors):
        raise GraphError(f"the key names {key.count('tensor')} tensors, and got {len(tensors)}")
    remaining = iter(tensors)
    return f.index(x, [next(remaining) if part == "tensor" else _parse(part) for part in key])


def _parse(part: str) -> f.KeyPart:
    if part in ("None", "..."):
        return None if part == "None" else ...
    if re.fullmatch(_BOUND, part):
        return int(part)
    if bounds := _SLICE.fullmatch(part):
        return slice(*(bound and int(bound) for bound in bounds.groups()))
    raise GraphError(f"{quoted(part)} is not a part of an index")


@operator("outboard", "MoveAxis")
def move_axis(x: Value, *, source: Ints, destination: Ints) -> Value:
    """Moves axes to new positions. The others keep their order."""
    return p.moveaxis(x, source, destination)


@operator("outboard", "SwapAxes")
def swap_axes(x: Value, *, first: int, second: int) -> Value:
    """Exchanges two axes."""
    a, b = p.axis_of(x, first), p.axis_of(x, second)
    return p.transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


@operator("outboard", "BroadcastTo")
def broadcast_to(x: Value, *, shape: Ints) -> Value:
    """Repeats `x` to exactly this shape, where ONNX's Expand may give a larger one."""
    return p.broadcast_to(x, shape)


@operator("outboard", "SplitEvenly")
def split_evenly(x: Value, *, axis: int = 0, output_count: int) -> list[Value]:
    """Cuts an axis into equal parts, where ONNX's Split allows a shorter last one."""
    extent = x.shape[p.axis_of(x, axis)]
    if output_count < 1 or extent % output_count:
        raise ShapeError(f"axis {axis} of {x} does not split into {output_count} equal parts")
    return p.split(x, [extent // output_count] * output_count, axis)


@operator("outboard", "TakeAlongAxis")
def take_along_axis(x: Value, indices: Value, *, axis: int = -1) -> Value:
    """One element along an axis for each index. Unlike in GatherElements, other axes broadcast."""
    axis = p.axis_of(x, axis)
    shape = p.broadcast_shapes(*((*v.shape[:axis], 1, *v.shape[axis + 1 :]) for v in (x, indices)))
    if indices.ndim != x.ndim or shape is None:
        raise ShapeError(f"cannot index {x} along axis {axis} with {indices}")
    checked = p.checked_indices(indices, x.shape[axis])
    coordinates = [checked if k == axis else f.positions_along(x, k) for k in range(x.ndim)]
    return p.gather(x.reshape(x.size), f.ravel(coordinates, x.shape), 0)
