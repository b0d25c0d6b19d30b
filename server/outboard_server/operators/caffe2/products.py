"""Matrix products and fully connected layers."""

import math

from outboard.errors import ShapeError
from outboard_server import primitives as p
from outboard_server.operators.registry import operator
from outboard_server.primitives import Value


def _matrix(x: Value, axis: int) -> Value:
    """The axes before `axis` merged into rows, and the others into columns."""
    axis = p.axis_of(x, axis)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _transposed_if(wanted: bool, x: Value) -> Value:
    return p.moveaxis(x, -1, -2) if wanted and x.ndim > 1 else x


def _fully_connected(x: Value, matrix: Value, bias: Value, axis: int) -> Value:
    product, width = _matrix(x, axis) @ matrix, matrix.shape[1]
    if bias.size != width:
        raise ShapeError(f"the bias {bias} must have one element for each of {width} outputs")
    return (product + bias.reshape(width)).reshape(*x.shape[:axis], width)


@operator("caffe2", "FC")
def fc(x: Value, weight: Value, bias: Value, *, axis: int = 1, axis_w: int = 1) -> Value:
    """`x @ weight.T + bias`, with the two flattened to matrices at `axis` and `axis_w`."""
    return _fully_connected(x, _matrix(weight, axis_w).transpose(1, 0), bias, axis)


@operator("caffe2", "FCTransposed")
def fc_transposed(x: Value, weight: Value, bias: Value, *, axis: int = 1, axis_w: int = 1) -> Value:
    """`x @ weight + bias`, with the two flattened to matrices at `axis` and `axis_w`."""
    return _fully_connected(x, _matrix(weight, axis_w), bias, axis)


@operator("caffe2", "MatMul")
def mat_mul(
    a: Value,
    b: Value,
    *,
    axis_a: int = 1,
    axis_b: int = 1,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Value:
    """`a @ b`, with each flattened to a matrix at its axis and then perhaps transposed."""
    return _transposed_if(trans_a, _matrix(a, axis_a)) @ _transposed_if(trans_b, _matrix(b, axis_b))


@operator("caffe2", "BatchMatMul")
def batch_mat_mul(
    a: Value, b: Value, *, trans_a: bool = False, trans_b: bool = False, broadcast: bool = False
) -> Value:
    """`a @ b` as in NumPy, except that two vectors give the shape [1]."""
    product = _transposed_if(trans_a, a) @ _transposed_if(trans_b, b)
    if not broadcast and min(a.ndim, b.ndim) > 1:
        batches = {math.prod(x.shape[:-2]) for x in (a, b, product)}
        if len(batches) > 1:
            raise ShapeError(f"the leading axes of {a} and {b} differ, which needs broadcast=1")
    return product if product.ndim else product.reshape(1)
