"""Non-maximum suppression."""

import math
from typing import NamedTuple

from outboard_kernels.dtypes import INT64
from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import indexing, reductions
from outboard_server.compiler.operators.arguments import read_int, require_rank, scalar
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Operand, Value
from outboard_server.compiler.scope import Scope


class _Boxes(NamedTuple):
    """Boxes as two opposite corners, each with its two coordinates on the last axis."""

    low: Value
    high: Value

    @property
    def area(self) -> Value:
        return reductions.product(p.relu(self.high - self.low), -1)

    def overlap(self, other: "_Boxes") -> Value:
        """Return intersection over union. Two empty boxes yield NaN, which passes no threshold."""
        shared = _Boxes(p.maximum(self.low, other.low), p.minimum(self.high, other.high)).area
        return shared / (self.area + other.area - shared)


@operator("onnx", "NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: bool = False,
    scope: Scope,
) -> Value:
    """The (example, class, box) of each box that overlaps no better chosen one, best first."""
    require_rank(scores, 3)
    batch, count = scores.shape[0], scores.shape[2]
    if boxes.shape != (batch, count, 4):
        raise ShapeError(f"the scores {scores} need boxes of [{batch}, {count}, 4], not {boxes}")
    limit = max_output_boxes_per_class
    rounds = 0 if limit is None else min(count, read_int(limit, "max_output_boxes_per_class"))
    tolerated: Operand = 0
    if iou_threshold is not None:
        share = scalar(iou_threshold, "iou_threshold")
        tolerated = p.guard(share, (share >= 0) & (share <= 1), "iou_threshold {} is not in [0, 1]")
    if score_threshold is None:
        remaining = p.equal(scores, scores)
    else:
        remaining = scores > scalar(score_threshold, "score_threshold")

    corners = _corners(p.widened(boxes), center_point_box)
    choices: list[Value] = []
    # Each round chooses one box for every example and class at once, or -1 where none is left.
    while len(choices) < rounds and remaining.max().read():
        best = _best(p.widened(scores), remaining)
        choices.append(p.where(remaining.max(2, keepdims=True), best, -1))
        remaining = remaining & ~_suppressed(corners, best, tolerated)
        scope.settle(remaining, choices[-1])
    if not choices:
        return p.full((0, 3), 0, INT64)

    table = p.concatenate(choices, 2)
    found = indexing.true_positions(table >= 0)
    example, category, _ = indexing.unravel(found, table.shape)
    return p.stack([example, category, p.gather(table.reshape(table.size), found, 0)], 1)


def _corners(boxes: Value, centred: bool) -> _Boxes:
    first, second = p.split(boxes, [2, 2], -1)
    if centred:
        return _Boxes(first - second / 2, first + second / 2)
    return _Boxes(p.minimum(first, second), p.maximum(first, second))


def _best(scores: Value, remaining: Value) -> Value:
    """Return the position of the first highest remaining score, even if that is -inf."""
    highest = p.where(remaining, scores, -math.inf).max(2, keepdims=True)
    is_best = remaining & p.equal(scores, highest)
    return reductions.arg_extreme(is_best, 2, largest=True, keepdims=True)


def _suppressed(boxes: _Boxes, best: Value, tolerated: Operand) -> Value:
    """Return for each example, class and box whether it is the best, or overlaps it too much."""
    rows = p.broadcast_to(best, (*best.shape[:2], 2))
    corners = (indexing.take_along_axis(corner, rows, 1) for corner in boxes)
    chosen = _Boxes(*(p.expand_dims(corner, 2) for corner in corners))
    overlaps = chosen.overlap(_Boxes(*(p.expand_dims(corner, 1) for corner in boxes)))
    return (overlaps > tolerated) | p.equal(reductions.positions_along(overlaps, 2), best)
