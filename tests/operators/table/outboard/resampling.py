import numpy as np

import outboard as ob
from support.table import F32, Refusal, Sample, T, node, operator

POSITIONS = np.float32([-0.4, 0.3, 2.75, 4.2])


def resampled(x, *smoothing):
    return node("outboard.Resample", axis=-1)(x, POSITIONS, *smoothing)


def interpolated(x):
    return np.array([np.interp(POSITIONS, range(5), row) for row in x], x.dtype)


def smoothed(x):
    weights = np.maximum(0, 1 - abs(np.arange(5)[:, None] - POSITIONS) / 1.5)
    return (x @ (weights / weights.sum(0))).astype(x.dtype)


operator(
    "outboard.Resample",
    Sample(resampled, interpolated, T(2, 5), dtypes=[F32]),
    Sample(lambda x: resampled(x, np.array(1.5)), smoothed, T(2, 5), dtypes=[F32]),
    Refusal(ob.InvalidArgumentError, "at least 1", lambda x: resampled(x, np.array(0.5)), T(2, 5)),
    Refusal(ob.ShapeError, "which is empty", resampled, T(2, 0)),
)
