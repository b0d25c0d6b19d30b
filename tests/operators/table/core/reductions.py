from functools import partial

import numpy as np
import scipy.special

import outboard as ob
from support.table import (
    ALL,
    BF16,
    F16,
    F32,
    FLOATS,
    I32,
    I64,
    Given,
    Refusal,
    Sample,
    T,
    node,
    operator,
)


def both(function, reference, *inputs, dtypes=(F32,), gradient=True, **settings):
    pair = partial(function, **settings), partial(reference, **settings)
    return Sample(*pair, *inputs, dtypes=dtypes, gradient=gradient)


def reduction(name, function, reference, dtypes=ALL, more=()):
    sample = partial(both, function, reference)
    operator(
        name,
        sample(T(3, 5), dtypes=dtypes),
        sample(T(2, 3, 4), axis=1),
        sample(T(2, 3, 4), axis=(-1, 0), keepdims=True),
        sample(T(2, 1, 4), axis=1),
        sample(T(2, 3), axis=()),
        sample(T()),
        sample(T(0, 3), axis=1),
        sample(Given([[1, np.nan], [np.inf, 2], [3, 4]]), axis=1, gradient=False),
        Refusal(
            ob.ShapeError,
            r"axis 2 is out of range for float32\[2, 3\]",
            lambda x: function(x, 2),
            T(2, 3),
        ),
        Refusal(ob.ShapeError, "twice", lambda x: function(x, (0, -2)), T(2, 3)),
        *more,
    )


reduction(
    "onnx.ReduceSum",
    ob.sum,
    np.sum,
    more=[
        both(ob.sum, np.sum, T(0, 3), axis=0),
        # Long enough for a GPU to share a sum between lanes and blocks, each way round.
        *(
            both(ob.sum, np.sum, T(*shape), axis=axis, gradient=False)
            for shape, axis in [
                ((20_001,), None),
                ((3, 17_000), 1),
                ((3000, 37), 0),
                ((300, 3), 1),
                ((40, 3, 500), (0, 2)),
                ((4, 3000), 0),
            ]
        ),
        both(ob.sum, np.sum, T(5000, 2, low=1), axis=0, dtypes=[F16, BF16]),
    ],
)
reduction(
    "outboard.ReduceMean",
    ob.mean,
    np.mean,
    more=[both(ob.mean, np.mean, T(900, low=99, high=200), dtypes=[F16])],
)
operator(
    "onnx.ReduceMean",
    Sample(node("ReduceMean", keepdims=False), np.mean, T(3, 5), dtypes=FLOATS),
    both(ob.mean, np.mean, T(2, 3, 4, low=0, high=9), axis=1, dtype=I32, dtypes=[I32]),
)
reduction(
    "onnx.ReduceProd",
    ob.prod,
    np.prod,
    more=[
        both(ob.prod, np.prod, Given([[0, 2, 3], [0, 0, 4]]), axis=1),
        both(ob.prod, np.prod, T(0, 2), axis=0),
    ],
)
reduction(
    "onnx.ReduceMax",
    ob.max,
    np.max,
    more=[
        Sample(ob.max, partial(np.max, initial=-np.inf), T(0), gradient=False),
        both(ob.max, np.max, T(2, 20_000), axis=1, gradient=False),
        both(ob.any, np.any, T(9, 2), axis=1, dtypes=[I32]),
        both(ob.any, np.any, T(0), dtypes=[I32]),
    ],
)
reduction(
    "onnx.ReduceMin",
    ob.min,
    np.min,
    more=[
        both(ob.all, np.all, T(9, 2), axis=1, dtypes=[I32]),
        both(ob.all, np.all, T(0), dtypes=[I32]),
    ],
)
reduction(
    "onnx.ReduceLogSumExp",
    ob.logsumexp,
    scipy.special.logsumexp,
    dtypes=[*FLOATS, I64],
    more=[
        both(
            ob.logsumexp,
            scipy.special.logsumexp,
            Given([[1000, 1001], [-np.inf, -np.inf]]),
            axis=1,
            gradient=False,
        )
    ],
)
reduction(
    "outboard.ReduceVariance",
    ob.var,
    np.var,
    more=[
        both(ob.var, np.var, T(3, 4), axis=0, ddof=1),
        both(ob.var, np.var, T(99, low=1000, high=1001), gradient=False),
    ],
)
operator(
    "outboard.ReduceStd",
    both(ob.std, np.std, T(3, 4), axis=0, ddof=1, dtypes=[F32, I32]),
    both(ob.std, np.std, T(3, 4, low=-900, high=900), keepdims=True, dtypes=[F16]),
    both(ob.std, np.std, Given([[1e30, 3e30], [1, np.inf], [1, np.nan]]), axis=1, gradient=False),
    both(ob.std, np.std, T(0, 3), axis=1),
)
operator(
    "outboard.Promote", Sample(lambda x: x.sum(), np.sum, T(300, low=0, high=100), dtypes=ALL[:-4])
)

for name, function, reference in [
    ("ArgMax", ob.argmax, np.argmax),
    ("ArgMin", ob.argmin, np.argmin),
]:
    operator(
        f"onnx.{name}",
        both(function, reference, T(4, 9), axis=1, dtypes=ALL),
        both(function, reference, T(4, 9), keepdims=True),
        both(function, reference, T(2, 3, 4), axis=-3, keepdims=True),
        both(function, reference, T()),
        both(function, reference, Given([1, np.nan, 9, np.nan]), gradient=False),
        Sample(
            node(name, keepdims=0, select_last_index=1), lambda x: np.int64(2), np.int32([7, 7, 7])
        ),
        Refusal(ob.ShapeError, "is empty", function, T(0)),
    )

operator(
    "onnx.CumSum",
    both(ob.cumsum, np.cumsum, T(3, 4), axis=1, dtypes=ALL),
    both(ob.cumsum, np.cumsum, T(3, 4)),
    both(ob.cumsum, np.cumsum, T(2, 4200, 2), axis=1, dtypes=[I32, F16]),
    both(ob.cumsum, np.cumsum, T(0, 2), axis=0),
    Sample(
        lambda x: node("CumSum", exclusive=1, reverse=1)(x, np.int64(0)),
        lambda x: x.sum(0) - x.cumsum(0),
        T(4, 3),
    ),
    Refusal(ob.ShapeError, "out of range", lambda x: x.cumsum(1), T(3)),
)
