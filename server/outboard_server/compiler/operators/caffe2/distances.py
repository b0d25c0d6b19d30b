"""Distances and similarities between matching rows."""

from collections.abc import Callable

from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, arranging, reductions
from outboard_server.compiler.operators.arguments import require_same_shape
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value

_LEAST_SQUARED_NORM = 1e-12


def _row_by_row(measure: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    """Apply a measure to two tensors as matrices, in at least 32 bits. A scalar is one row."""
    require_same_shape(x, y)
    x, y = map(p.floating, p.promote(x, y))
    a, b = (arranging.flatten(p.widened(operand), min(1, x.ndim)) for operand in (x, y))
    return measure(a, b).astype(x.dtype)


@operator("caffe2", "SquaredL2Distance")
def squared_l2_distance(x: Value, y: Value) -> Value:
    """Half the squared distance between matching rows."""
    return _row_by_row(lambda a, b: 0.5 * reductions.sum_of_squares(a - b, 1), x, y)


@operator("caffe2", "L1Distance")
def l1_distance(x: Value, y: Value) -> Value:
    """The sum of absolute differences between matching rows."""
    return _row_by_row(lambda a, b: reductions.l1_norm(a - b, 1), x, y)


@operator("caffe2", "DotProduct")
def dot_product(x: Value, y: Value) -> Value:
    """The dot product of matching rows. Each element of a vector is a row."""
    return _row_by_row(lambda a, b: (a * b).sum(1), x, y)


@operator("caffe2", "CosineSimilarity")
def cosine_similarity(x: Value, y: Value) -> Value:
    """The cosine of the angle between matching rows, or 0 if one of them is all zeros."""
    return _row_by_row(lambda a, b: (a * b).sum(1) / _norms(a) / _norms(b), x, y)


def _norms(rows: Value) -> Value:
    return p.sqrt(activations.clip(reductions.sum_of_squares(rows, 1), _LEAST_SQUARED_NORM, None))
