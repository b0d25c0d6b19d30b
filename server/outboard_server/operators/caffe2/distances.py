"""Distances and similarities between matching rows."""

import math

from outboard_server import functions as f
from outboard_server import primitives as p
from outboard_server.functions.arithmetic import accumulating
from outboard_server.operators.arguments import require_same_shape
from outboard_server.operators.registry import operator
from outboard_server.primitives import Value

_LEAST_SQUARED_NORM = 1e-12


def as_rows(x: Value) -> Value:
    """The first axis, and all others merged. A scalar is one row."""
    return x.reshape(math.prod(x.shape[:1]), math.prod(x.shape[1:]))


def _matching_rows(x: Value, y: Value) -> tuple[Value, Value]:
    require_same_shape(x, y)
    return as_rows(accumulating(x)), as_rows(accumulating(y))


@operator("caffe2", "SquaredL2Distance")
def squared_l2_distance(x: Value, y: Value) -> Value:
    """Half the squared distance between matching rows."""
    a, b = _matching_rows(x, y)
    return (0.5 * f.sum_of_squares(a - b, 1)).astype(p.floating(x).dtype)


@operator("caffe2", "L1Distance")
def l1_distance(x: Value, y: Value) -> Value:
    """The sum of absolute differences between matching rows."""
    a, b = _matching_rows(x, y)
    return f.l1_norm(a - b, 1).astype(x.dtype)


@operator("caffe2", "DotProduct")
def dot_product(x: Value, y: Value) -> Value:
    """The dot product of matching rows. Each element of a vector is a row."""
    a, b = _matching_rows(x, y)
    return (a * b).sum(1).astype(x.dtype)


@operator("caffe2", "CosineSimilarity")
def cosine_similarity(x: Value, y: Value) -> Value:
    """The cosine of the angle between matching rows, or 0 if one of them is all zeros."""
    a, b = map(p.widened, _matching_rows(x, y))
    return ((a * b).sum(1) / _norms(a) / _norms(b)).astype(p.floating(x).dtype)


def _norms(rows: Value) -> Value:
    return p.sqrt(f.clip(f.sum_of_squares(rows, 1), _LEAST_SQUARED_NORM, None))
