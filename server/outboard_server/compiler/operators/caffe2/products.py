"""Matrix products and fully connected layers."""

import math

from outboard_protocol.errors import ShapeError
from outboard_server.compiler.maths import arranging
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


def _fully_connected(x: Value, matrix: Value, bias: Value, axis: int) -> Value:
    product, width = arranging.as_matrix(x, axis) @ matrix, matrix.shape[1]
    if bias.size != width:
        raise ShapeError(f"the bias {bias} must have one element for each of {width} outputs")
    return (product + bias.reshape(width)).reshape(*x.shape[:axis], width)


@operator("caffe2", "FC")
def fc(x: Value, weight: Value, bias: Value, *, axis: int = 1, axis_w: int = 1) -> Value:
    """`x @ weight.T + bias`, with the two flattened to matrices at `axis` and `axis_w`."""
    return _fully_connected(x, arranging.as_matrix(weight, axis_w).transpose(1, 0), bias, axis)


@operator("caffe2", "FCTransposed")
def fc_transposed(x: Value, weight: Value, bias: Value, *, axis: int = 1, axis_w: int = 1) -> Value:
    """`x @ weight + bias`, with the two flattened to matrices at `axis` and `axis_w`."""
    return _fully_connected(x, arranging.as_matrix(weight, axis_w), bias, axis)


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
    a, b = arranging.as_matrix(a, axis_a), arranging.as_matrix(b, axis_b)
    return arranging.transposed_if(trans_a, a) @ arranging.transposed_if(trans_b, b)


@operator("caffe2", "BatchMatMul")
def batch_mat_mul(
    a: Value, b: Value, *, trans_a: bool = False, trans_b: bool = False, broadcast: bool = False
) -> Value:
    """`a @ b` as in NumPy, except that two vectors give the shape [1]."""
    product = arranging.transposed_if(trans_a, a) @ arranging.transposed_if(trans_b, b)
    if not broadcast and min(a.ndim, b.ndim) > 1:
        batches = {math.prod(x.shape[:-2]) for x in (a, b, product)}
        if len(batches) > 1:
            raise ShapeError(f"the leading axes of {a} and {b} differ, which needs broadcast=1")
    return product if product.ndim else product.reshape(1)
