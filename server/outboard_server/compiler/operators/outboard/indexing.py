"""NumPy's indexing, to read and to write."""

import re
from collections.abc import Iterator, Sequence

from outboard_protocol import limits
from outboard_protocol.errors import GraphError, LimitError, ShapeError, quoted
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import indexing, offsets, reductions, scattering
from outboard_server.compiler.maths.indexing import KeyPart
from outboard_server.compiler.operators.arguments import read_int
from outboard_server.compiler.operators.registry import Texts, operator
from outboard_server.compiler.primitives import Operand, Value
from outboard_server.compiler.scope import Scope

_BOUND = r"(-?[0-9]{1,20}|tensor)"
_SLICE = re.compile(f"{_BOUND}?:{_BOUND}?:{_BOUND}?")


@operator("outboard", "Index")
def index(x: Value, *tensors: Value, key: Texts, scope: Scope) -> Value:
    """`x[key]`, as in NumPy. A part is "3", "1::2", "...", "None" or "tensor", the next input.

    A slice's bound may be "tensor" too.
    """
    return indexing.index(x, _parse_key(key, tensors), scope.clamps_windows)


@operator("outboard", "Scatter")
def scatter(
    x: Value, values: Operand, *tensors: Value, key: Texts, mode: scattering.Mode = "set"
) -> Value:
    """A copy of `x` with the values written to `x[key]`, or combined with it. See Index's key.

    If only a slice's offset depends on data, the slice must lie in range.
    """
    return scattering.assign(p.strong(x), _parse_key(key, tensors), p.as_value(values), mode)


@operator("outboard", "DynamicSlice")
def dynamic_slice(x: Value, start: Value, length: Value, *, axis: int = 0) -> Value:
    """`length` slices along an axis from `start` on, all of which must exist."""
    return p.dynamic_slice(x, start, read_int(length, "the length"), axis)


@operator("outboard", "DynamicUpdateSlice")
def dynamic_update_slice(x: Value, update: Value, start: Value, *, axis: int = 0) -> Value:
    """A copy of `x` with the update where DynamicSlice would read. The other axes broadcast."""
    return p.dynamic_update_slice(x, update, start, axis)


@operator("outboard", "CheckIndices")
def check_indices(indices: Value, length: Value) -> Value:
    """The indices as int64. The run fails unless each is from 0 to `length - 1`."""
    return p.checked_indices(indices, read_int(length, "the length"), wrap=False)


def _parse_key(key: Texts, tensors: Sequence[Value]) -> list[KeyPart]:
    if len(key) > 2 * limits.MAX_RANK:
        raise LimitError(f"an index of {len(key)} parts is more than any tensor can take")
    if (count := sum(part.count("tensor") for part in key)) != len(tensors):
        raise GraphError(f"the key names {count} tensors, and got {len(tensors)}")
    remaining = iter(tensors)
    return [_parse_part(part, remaining) for part in key]


def _parse_part(part: str, tensors: Iterator[Value]) -> KeyPart:
    def parsed(bound: str) -> Value | int:
        return next(tensors) if bound == "tensor" else int(bound)

    if part in ("None", "..."):
        return None if part == "None" else ...
    if re.fullmatch(_BOUND, part):
        return parsed(part)
    if bounds := _SLICE.fullmatch(part):
        return offsets.slice_between(
            *(parsed(bound) if bound else None for bound in bounds.groups())
        )
    raise GraphError(f"{quoted(part)} is not a part of an index")


@operator("outboard", "TakeAlongAxis")
def take_along_axis(x: Value, indices: Value, *, axis: int = -1) -> Value:
    """One element along an axis for each index. Unlike in GatherElements, other axes broadcast."""
    axis = p.axis_of(x, axis)
    shape = p.broadcast_shapes(*((*v.shape[:axis], 1, *v.shape[axis + 1 :]) for v in (x, indices)))
    if indices.ndim != x.ndim or shape is None:
        raise ShapeError(f"cannot index {x} along axis {axis} with {indices}")
    checked = p.checked_indices(indices, x.shape[axis])
    coordinates = [reductions.positions_along(x, k) for k in range(x.ndim)]
    coordinates[axis] = checked
    return p.gather(x.reshape(x.size), indexing.ravel(coordinates, x.shape), 0)
