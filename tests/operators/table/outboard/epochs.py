import numpy as np

import outboard as ob
from support.table import Refusal, Sample, T, node, operator


def whole_epoch(x):
    """The position moves on, and the rows come once each, in an order that the numbers tell."""
    numbers = ob.arange(len(x))
    *position, rows, order = node("outboard.NextBatch", 4, size=len(x))(2, 0, 3, x, numbers)
    return *position, rows[ob.argsort(order)]


operator(
    "outboard.NextBatch",
    Sample(whole_epoch, lambda x: (np.int64(3), np.int64(0), x), T(5, 2)),
    Refusal(
        ob.ShapeError, "equally many rows", node("outboard.NextBatch", size=1), 0, 0, 0, T(3), T(4)
    ),
    Refusal(
        ob.InvalidArgumentError,
        "all 3 rows, not 4",
        node("outboard.NextBatch", size=4),
        0,
        0,
        0,
        T(3),
    ),
)
