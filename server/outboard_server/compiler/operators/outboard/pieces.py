"""What exporters use sequences for, without sequences."""

from outboard_protocol import limits
from outboard_protocol.errors import IndexOutOfRangeError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.operators.arguments import read_int, read_ints
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


@operator("outboard", "Piece")
def piece(
    x: Value, position: Value, split: Value | None = None, *, axis: int = 0, keepdims: bool = True
) -> Value:
    """One part of an axis that is cut up: ONNX's SplitToSequence, and then SequenceAt."""
    axis = p.axis_of(x, axis)
    extent, index = x.shape[axis], read_int(position, "the position")
    sizes = (1,) if split is None else read_ints(split, "the sizes", limits.MAX_GRAPH_NODES)
    is_even = split is None or split.ndim == 0  # The last part may still be shorter.
    is_valid = sizes[0] > 0 if is_even else (min(sizes, default=0) >= 0 and sum(sizes) == extent)
    if not is_valid:
        raise ShapeError(f"cannot cut axis {axis} of {x} into parts of {list(sizes)}")
    count = -(-extent // sizes[0]) if is_even else len(sizes)
    if not -count <= index < count:
        raise IndexOutOfRangeError(f"the position {index} is out of range for {count} parts")
    index %= count
    start, size = (index * sizes[0], sizes[0]) if is_even else (sum(sizes[:index]), sizes[index])
    part = p.slice_along(x, axis, start, start + size)
    return p.squeeze(part, axis) if split is None and not keepdims else part
