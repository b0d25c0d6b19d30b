"""Elementwise operators of several tensors."""

import functools
from collections.abc import Callable

from outboard_kernels.dtypes import BOOL
from outboard_protocol.errors import GraphError, ShapeError, quoted
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import arithmetic, arranging
from outboard_server.compiler.operators.arguments import require_same_shape, require_shape, scalar
from outboard_server.compiler.operators.caffe2.windows import Order
from outboard_server.compiler.operators.common import Binary
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value

_TRAILING = -1
_BROADCASTING = "Broadcasts as NumPy does or, with `broadcast`, lines `b` up with `a` from `axis`."


def _lined_up(b: Value, a: Value, broadcast: bool, axis: int, axis_str: str, order: str) -> Value:
    """Reshape `b` so that NumPy's broadcasting against `a` does what Caffe2's arguments ask."""
    if not broadcast:
        if axis != _TRAILING or axis_str:
            raise GraphError("axis and axis_str need broadcast=1")
        return b
    if axis_str:
        if axis != _TRAILING:
            raise GraphError("takes axis or axis_str, not both")
        if axis_str not in tuple(order):
            raise GraphError(f"axis_str must be a letter of {order}, not {quoted(axis_str)}")
        axis = order.index(axis_str)
    if b.size == 1:
        return b.reshape()
    start = a.ndim - b.ndim if axis == _TRAILING else axis
    shape = b.shape + (1,) * (a.ndim - b.ndim - max(start, 0))
    if not 0 <= start <= a.ndim - b.ndim or p.broadcast_shapes(a.shape, shape) != a.shape:
        place = "the last axes" if axis == _TRAILING else f"the axes from {axis} on"
        raise ShapeError(f"cannot line {b} up with {place} of {a}")
    return p.reshape(b, shape)


def _binary(name: str, function: Binary, doc: str) -> None:
    @operator("caffe2", name, doc=f"{doc} {_BROADCASTING}")
    def lower(
        a: Value,
        b: Value,
        *,
        broadcast: bool = False,
        axis: int = _TRAILING,
        axis_str: str = "",
        order: Order = "NCHW",
    ) -> Value:
        return function(a, _lined_up(b, a, broadcast, axis, axis_str, order))


_binary("Add", p.add, "`a + b`.")
_binary("Sub", p.subtract, "`a - b`.")
_binary("Mul", p.multiply, "`a * b`.")
_binary("Div", arithmetic.truncating_divide, "`a / b`, rounded toward zero for integers.")
_binary("EQ", p.equal, "`a == b`.")
_binary("NE", p.not_equal, "`a != b`.")
_binary("LT", p.less, "`a < b`.")
_binary("LE", p.less_equal, "`a <= b`.")
_binary("GT", lambda a, b: a > b, "`a > b`.")
_binary("GE", lambda a, b: a >= b, "`a >= b`.")
_binary("And", arithmetic.logical(p.bitwise_and), "Logical and.")
_binary("Or", arithmetic.logical(p.bitwise_or), "Logical or.")
_binary("Xor", arithmetic.logical(p.bitwise_xor), "Logical exclusive or.")
_binary("BitwiseAnd", p.bitwise_and, "`a & b`.")
_binary("BitwiseOr", p.bitwise_or, "`a | b`.")
_binary("BitwiseXor", p.bitwise_xor, "`a ^ b`.")


@operator("caffe2", "Pow", doc=f"`a ** b`, or `a ** exponent`. {_BROADCASTING}")
def power(
    a: Value,
    b: Value | None = None,
    *,
    exponent: float | None = None,
    broadcast: bool = False,
    axis: int = _TRAILING,
    axis_str: str = "",
    order: Order = "NCHW",
) -> Value:
    if b is not None and exponent is None:
        return arithmetic.power_as_base(a, _lined_up(b, a, broadcast, axis, axis_str, order))
    if b is None and exponent is not None:
        return arithmetic.power_as_base(a, exponent)
    raise GraphError("needs either a second input or the argument 'exponent'")


def _variadic(name: str, combine: Callable[[list[Value]], Value], doc: str) -> None:
    @operator("caffe2", name, doc=f"The elementwise {doc} of tensors of one shape.")
    def lower(first: Value, *others: Value) -> Value:
        require_same_shape(first, *others)
        return combine([first, *others])


_variadic("Sum", arithmetic.sum_of, "sum")
_variadic("Mean", arithmetic.mean_of, "mean")
_variadic("Max", lambda terms: functools.reduce(p.maximum, terms), "maximum")
_variadic("Min", lambda terms: functools.reduce(p.minimum, terms), "minimum")


@operator("caffe2", "WeightedSum")
def weighted_sum(x: Value, weight: Value, *more: Value, grad_on_w: bool = False) -> Value:
    """`x0 * w0 + x1 * w1 + ...` for scalar weights, which have gradients whatever `grad_on_w`."""
    if len(more) % 2:
        raise GraphError(f"needs a weight for each tensor, and got {len(more) + 2} inputs")
    tensors, weights = (x, *more[::2]), (weight, *more[1::2])
    require_same_shape(*tensors)
    pairs = zip(tensors, weights, strict=True)
    terms = [p.accumulating(tensor) * scalar(factor, "a weight") for tensor, factor in pairs]
    return arithmetic.sum_of(terms).astype(x.dtype)


@operator("caffe2", "ElementwiseLinear")
def elementwise_linear(x: Value, w: Value, b: Value, *, axis: int = 1) -> Value:
    """`x * w + b`, with a weight and a bias for each element of the axes from `axis` on."""
    rows = arranging.as_matrix(p.accumulating(x), axis)
    require_shape(w, rows.shape[1:], "the weights")
    require_shape(b, rows.shape[1:], "the biases")
    return p.reshape(rows * w + b, x.shape).astype(x.dtype)


@operator("caffe2", "RowMul")
def row_mul(x: Value, w: Value) -> Value:
    """Multiplies each row by its own weight."""
    return x * _one_for_each_row(w, x)


@operator("caffe2", "Where")
def where(condition: Value, a: Value, b: Value, *, broadcast_on_rows: bool = False) -> Value:
    """`a` where the condition holds, and `b` elsewhere. It may choose whole rows."""
    p.require_dtype(condition, {BOOL}, "a condition of bools")
    require_same_shape(a, b)
    if broadcast_on_rows:
        return p.where(_one_for_each_row(condition, a), a, b)
    require_same_shape(condition, a)
    return p.where(condition, a, b)


@operator("caffe2", "Conditional")
def conditional(condition: Value, a: Value, b: Value) -> Value:
    """The rows of `a` where the condition holds, and those of `b` elsewhere."""
    return where(condition, a, b, broadcast_on_rows=True)


def _one_for_each_row(values: Value, x: Value) -> Value:
    if x.shape[:1] != (values.size,):
        raise ShapeError(f"{values} does not have one element for each row of {x}")
    return values.reshape(values.size, *[1] * (x.ndim - 1))
