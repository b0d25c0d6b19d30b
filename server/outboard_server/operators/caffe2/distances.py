"""Distances and similarities between matching rows."""

import math

from outboard_server.operators.arguments import require_same_shape
from outboard_server.operators.registry import operator
from outboard_server.primitives import Value


def as_rows(x: Value) -> Value:
    """The first axis, and all others merged. A scalar is one row."""
    return x.reshape(math.prod(x.shape[:1]), math.prod(x.shape[1:]))


@operator("caffe2", "SquaredL2Distance")
def squared_l2_distance(x: Value, y: Value) -> Value:
    """Half the squared distance between matching rows."""
    require_same_shape(x, y)
    difference = as_rows(x - y)
    return 0.5 * (difference * difference).sum(axis=1)
