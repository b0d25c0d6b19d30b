from functools import partial

import numpy as np
from scipy.special import logsumexp

import outboard as ob
from support.table import F32, FLOATS, I32, I64, Given, Refusal, Sample, T, node, operator


def l1(x, **over):
    return abs(x).sum(**over)


def sum_square(x, **over):
    return np.square(x).sum(**over)


def log_sum(x, **over):
    return np.log(x.sum(**over))


def reduction(name, reference, *more, low=-2):
    operator(
        f"onnx.{name}",
        Sample(
            node(name, keepdims=0),
            lambda x, axes: reference(x, axis=(0, 2)),
            *(T(2, 3, 4, low=low), np.int64([0, -1])),
            dtypes=FLOATS,
        ),
        Sample(node(name), partial(reference, keepdims=True), T(0, 2), gradient=False),
        *more,
    )


reduction("ReduceL1", l1, Sample(node("ReduceL1", noop_with_empty_axes=1), np.abs, T(2, 3)))
reduction("ReduceSumSquare", sum_square)
reduction("ReduceLogSum", log_sum, low=0.5)
reduction(
    "ReduceL2",
    np.linalg.norm,
    Sample(lambda x: ob.grad(node("ReduceL2")(x), [x]), np.copy, Given([0, 0]), gradient=False),
)

for name, reference, *more in [
    ("ReduceSum@12", np.sum),
    ("ReduceProd@17", np.prod),
    ("ReduceMax@17", np.max),
    ("ReduceMin@17", np.min),
    ("ReduceL1@17", l1),
    ("ReduceL2@17", np.linalg.norm),
    ("ReduceSumSquare@17", sum_square),
    ("ReduceLogSum@17", log_sum),
    ("ReduceLogSumExp@17", logsumexp),
    (
        "ReduceMean@17",
        np.mean,
        Sample(
            node("ReduceMean@17"),
            lambda x: x[:1],
            Given([1 - 2**31, 1 - 2**31, -(2**31)]),
            dtypes=[I32, I64],
        ),
    ),
]:
    over_last = partial(reference, axis=-1, keepdims=True)
    operator(f"onnx.{name}", Sample(node(name, axes=(-1,)), over_last, T(2, 3, low=0.5)), *more)

operator(
    "onnx.CumProd",
    Sample(node("CumProd"), np.cumprod, T(2, 7), np.int64(1), dtypes=FLOATS),
    Sample(
        node("CumProd", exclusive=1, reverse=1),
        lambda x, axis: np.array([0, 12, 4, 1], x.dtype),
        *(Given([2, 0, 3, 4]), np.int32(-1)),
        dtypes=[I32, F32],
    ),
)

RUNNING = node("LogCumSumExp")
operator(
    "onnx.LogCumSumExp",
    Sample(RUNNING, np.logaddexp.accumulate, T(7, 2), dtypes=FLOATS),
    Sample(
        RUNNING,
        np.logaddexp.accumulate,
        Given([-np.inf, -np.inf, -1000, 1000, np.inf, 0, np.nan, 1]),
        gradient=False,
    ),
    Sample(
        lambda x: ob.grad(RUNNING(x)[-1], [x]),
        lambda x: np.array([0, 0, 0.5, 0.5]),
        Given([-np.inf, -np.inf, 3, 3]),
        gradient=False,
    ),
    Refusal(ob.ShapeError, "out of range", RUNNING, T()),
)
