import numpy as np

import outboard as ob
from support.table import Refusal, Sample, T, node, operator


def statistics(**attributes):
    return node("outboard.RunningStatistics", 2, momentum=0.75, **attributes)


def moved(ddof):
    return lambda x, mean, variance: (
        0.75 * mean + 0.25 * x.mean((0, 2)),
        0.75 * variance + 0.25 * x.var((0, 2), ddof=ddof),
    )


BATCH = T(2, 3, 2), T(3), T(3)
UNBIASED = statistics(training_mode=True, unbiased=True)
operator(
    "outboard.RunningStatistics",
    Sample(statistics(), lambda x, mean, variance: (mean, variance), *BATCH, gradient=False),
    Sample(statistics(training_mode=True), moved(0), *BATCH, gradient=False),
    Sample(UNBIASED, moved(1), *BATCH, gradient=False),
    Refusal(ob.ShapeError, "needs 2 value", UNBIASED, T(1, 3), T(3), T(3)),
)

# What its attributes do to the gradient is compared with PyTorch in tests/models.
IDS = np.array([[1, 3], [1, 0]])
operator(
    "outboard.Embedding",
    Sample(node("outboard.Embedding", padding_index=2), lambda x, ids: x[ids], T(4, 2), IDS),
    Refusal(ob.ShapeError, "rank 2", node("outboard.Embedding"), T(4), IDS),
)
