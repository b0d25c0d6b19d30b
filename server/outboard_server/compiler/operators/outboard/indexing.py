"""NumPy's indexing, to read and to write."""

import re
from collections.abc import Sequence

from outboard_protocol import limits
from outboard_protocol.errors import GraphError, LimitError, ShapeError, quoted
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import indexing, reductions, scattering
from outboard_server.compiler.maths.indexing import KeyPart
from outboard_server.compiler.operators.registry import Texts, operator
from outboard_server.compiler.primitives import Operand, Value

_BOUND = r"(-?[0-9]{1,20})"
_SLICE = re.compile(f"{_BOUND}?:{_BOUND}?:{_BOUND}?")


@operator("outboard", "Index")
def index(x: Value, *tensors: Value, key: Texts) -> Value:
    """`x[key]`, as in NumPy. A part is "3", "1::2", "...", "None" or "tensor", the next input."""
    return indexing.index(x, _parse_key(key, tensors))


@operator("outboard", "Scatter")
def scatter(
    x: Value, values: Operand, *tensors: Value, key: Texts, mode: scattering.Mode = "set"
) -> Value:
    """A copy of `x` with the values written to `x[key]`, or combined with it. See Index's key."""
    return scattering.assign(p.strong(x), _parse_key(key, tensors), p.as_value(values), mode)


def _parse_key(key: Texts, tensors: Sequence[Value]) -> list[KeyPart]:
    if len(key) > 2 * limits.MAX_RANK:
        raise LimitError(f"an index of {len(key)} parts is more than any tensor can take")
    if key.count("tensor") != len(tensors):
        raise GraphError(f"the key names {key.count('tensor')} tensors, and got {len(tensors)}")
    remaining = iter(tensors)
    return [next(remaining) if part == "tensor" else _parse_part(part) for part in key]


def _parse_part(part: str) -> KeyPart:
    if part in ("None", "..."):
        return None if part == "None" else ...
    if re.fullmatch(_BOUND, part):
        return int(part)
    if bounds := _SLICE.fullmatch(part):
        return slice(*(bound and int(bound) for bound in bounds.groups()))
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
