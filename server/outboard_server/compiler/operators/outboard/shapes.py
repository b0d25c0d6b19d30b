"""NumPy's ways to rearrange elements, where ONNX has none or needs to know a shape."""

from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import arranging
from outboard_server.compiler.operators.arguments import read_ints, require_rank
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Value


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
def broadcast_to(x: Value, sizes: Value | None = None, *, shape: Ints = ()) -> Value:
    """Repeats `x` to exactly this shape, or these sizes. ONNX's Expand may give a larger one."""
    return p.broadcast_to(x, shape if sizes is None else read_ints(sizes, "the shape"))


@operator("outboard", "SplitEvenly")
def split_evenly(x: Value, *, axis: int = 0, output_count: int) -> list[Value]:
    """Cuts an axis into equal parts, where ONNX's Split allows a shorter last one."""
    return arranging.split_evenly(x, output_count, axis)


@operator("outboard", "Tile")
def tile(x: Value, sizes: Value | None = None, *, repeats: Ints = ()) -> Value:
    """`np.tile`. Unlike in ONNX, the shorter of the shape and the repeats gets leading 1s.

    `sizes` may give the repeats instead.
    """
    repeats = repeats if sizes is None else read_ints(sizes, "the repeats")
    rank = max(x.ndim, len(repeats))
    return arranging.tile(
        p.expand_dims(x, range(rank - x.ndim)), (1,) * (rank - len(repeats)) + repeats
    )


@operator("outboard", "Repeat")
def repeat(x: Value, counts: Value, *, axis: int = 0) -> Value:
    """`np.repeat`: each slice along an axis, as often as one count or its own says."""
    return arranging.repeat(x, counts, axis)


@operator("outboard", "Roll")
def roll(
    x: Value, sizes: Value | None = None, *, shifts: Ints = (), axes: Ints | None = None
) -> Value:
    """`np.roll`: shifts elements along axes, or else in row-major order, and wraps them around.

    `sizes` may give the shifts instead.
    """
    shifts = shifts if sizes is None else read_ints(sizes, "the shifts")
    if axes is None:
        return p.reshape(roll(x.reshape(x.size), shifts=shifts, axes=(0,)), x.shape)
    pairs = p.broadcast_shapes((len(shifts),), (len(axes),))
    if pairs is None:
        raise ShapeError(f"cannot pair the shifts {list(shifts)} with the axes {list(axes)}")
    totals = [0] * x.ndim
    for k in range(*pairs):
        totals[p.axis_of(x, axes[k % len(axes)])] += shifts[k % len(shifts)]
    for axis, (extent, total) in enumerate(zip(x.shape, totals, strict=True)):
        if extent and (shift := total % extent):
            x = p.concatenate(p.split(x, [extent - shift, shift], axis)[::-1], axis)
    return x


@operator("outboard", "Diagonal")
def diagonal(x: Value, *, offset: int = 0, axes: Ints = (0, 1)) -> Value:
    """`np.diagonal`: the elements [i, i + offset] of two axes, along a new last one."""
    return arranging.diagonal(p.moveaxis(x, axes, (-2, -1)), offset)


@operator("outboard", "Diag")
def diag(x: Value, *, offset: int = 0) -> Value:
    """`np.diag`: a diagonal of a matrix, or the square matrix with a vector as that diagonal."""
    require_rank(x, 1, 2)
    return arranging.diagonal(x, offset) if x.ndim == 2 else arranging.diagonal_matrix(x, offset)
