"""Checks that operators of every domain make of their inputs."""

from outboard_kernels.dtypes import FLOATS, INTEGERS, UINT64
from outboard_kernels.program import Spec
from outboard_protocol import limits
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Value


def read_ints(x: Value, what: str, at_most: int = 2 * limits.MAX_RANK) -> tuple[int, ...]:
    """Return the contents of a tensor that holds a shape, axes or the like. See `Value.read`."""
    p.require_dtype(x, INTEGERS, f"integers for {what}")
    if x.ndim > 1 or x.size > at_most:
        raise ShapeError(f"{what} must be a list of at most {at_most:,} integers, not {x}")
    return tuple(x.read_numbers())


def read_axes(axes: Value | None, none_if_empty: bool) -> tuple[int, ...] | None:
    """Return an ONNX reduction's axes. An empty list means all (None), unless `none_if_empty`."""
    named = () if axes is None else read_ints(axes, "the axes")
    return named if named or none_if_empty else None


def read_int(x: Value, what: str) -> int:
    return read_ints(scalar(x, what), what)[0]


def read_scales(scales: Value, count: int) -> list[float]:
    p.require_dtype(scales, FLOATS, "floats for the scales")
    if scales.shape != (count,):
        raise ShapeError(f"needs {count} scales, and got {scales}")
    return [float(scale) for scale in scales.read()]


def scalar(x: Value, what: str) -> Value:
    if x.size != 1:
        raise ShapeError(f"{what} must have one element, not {x}")
    return x.reshape()


def require_rank(x: Value, *ranks: int) -> None:
    if x.ndim not in ranks:
        raise ShapeError(f"needs a tensor of rank {' or '.join(map(str, ranks))}, and got {x}")


def require_shape(x: Value, shape: tuple[int, ...], what: str) -> None:
    if x.shape != shape:
        raise ShapeError(f"{what} must have the shape {list(shape)}, not {x}")


def require_same_shape(first: Value, *others: Value) -> None:
    for other in others:
        if other.shape != first.shape:
            raise ShapeError(f"needs equal shapes, and got {first} and {other}")


def checked_draw(draw: Value) -> Value:
    if draw.spec != Spec(UINT64, (4,)):
        raise InvalidArgumentError(f"a draw must be uint64[4], as Draw gives it, not {draw}")
    return draw


def refuse_inputs(**inputs: Value | None) -> None:
    """Raise if any of these optional inputs, which a standard defines and we lack, is given."""
    for name, given in inputs.items():
        if given is not None:
            raise InvalidArgumentError(f"the input {name} is not supported")
