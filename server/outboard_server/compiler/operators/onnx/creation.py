"""Operators that make tensors from little or nothing."""

import numpy as np

from outboard_kernels.dtypes import FLOAT32, INT64, UINT64
from outboard_protocol.errors import GraphError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import arranging
from outboard_server.compiler.operators.arguments import read_int, read_ints, require_rank, scalar
from outboard_server.compiler.operators.registry import Floats, Ints, operator
from outboard_server.compiler.primitives import Value


@operator("onnx", "Constant")
def constant(
    *,
    value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    """A tensor that is part of the graph. Floats are float32, and ints are int64."""
    spellings = [
        (value, None),
        (value_float, FLOAT32),
        (value_floats, FLOAT32),
        (value_int, INT64),
        (value_ints, INT64),
    ]
    given = [(contents, dtype) for contents, dtype in spellings if contents is not None]
    if len(given) != 1:
        raise GraphError(f"needs exactly one attribute for its value, and got {len(given)}")
    return p.constant(*given[0])


@operator("onnx", "ConstantOfShape")
def constant_of_shape(shape: Value, *, value: np.ndarray | None = None) -> Value:
    """One value throughout; by default, a float32 zero."""
    fill = p.constant(0, FLOAT32) if value is None else scalar(p.constant(value), "the value")
    return p.broadcast_to(fill, read_ints(shape, "the shape"))


@operator("onnx", "EyeLike")
def eye_like(x: Value, *, k: int = 0, dtype: np.dtype | None = None) -> Value:
    """A matrix like `x`, with ones on the k-th diagonal above the main one and zeros elsewhere."""
    require_rank(x, 2)
    is_on_diagonal = p.equal(arranging.diagonal_offsets(*x.shape), k)
    return is_on_diagonal.astype(x.dtype if dtype is None else dtype)


@operator("onnx", "OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    """`values[1]` at each index along a new axis, else `values[0]`. -1 means the last class."""
    classes, count = indices.astype(INT64), scalar(depth, "the depth").astype(INT64)
    if indices.dtype != UINT64:  # The cast has made uint64's highest values negative.
        classes = p.where(classes < 0, classes + count, classes)
    return one_hot_10(classes, depth, values, axis=axis)


@operator("onnx", "OneHot@10")
def one_hot_10(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    """OneHot, in which a negative index marks nothing."""
    if values.size != 2:
        raise ShapeError(f"the values must be a pair, off and on, not {values}")
    off, on = (p.squeeze(value) for value in p.split(values.reshape(2), [1, 1], 0))
    count = read_int(depth.astype(INT64), "the depth")
    return p.where(arranging.one_hot(indices.astype(INT64), count, axis), on, off)
