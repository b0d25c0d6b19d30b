"""Values at the edges of the dtypes are tested in tests/sdk/test_numpy_functions.py."""

from functools import partial

import numpy as np

import outboard as ob
from support.table import F16, F32, I32, Given, Refusal, Sample, T, operator

operator("outboard.Hypot", Sample(ob.hypot, np.hypot, T(3, 4), T(4), dtypes=(F16, F32)))
operator(
    "outboard.LogAddExp",
    Sample(ob.logaddexp, np.logaddexp, Given([1, -3, 900]), Given([1, 2, 899]), dtypes=(F32,)),
)
operator(
    "outboard.RoundDecimals",
    Sample(partial(ob.round, decimals=1), partial(np.round, decimals=1), T(9), gradient=False),
    Sample(
        partial(ob.round, decimals=-1),
        partial(np.round, decimals=-1),
        Given([15, 25, -26]),
        dtypes=(I32,),
    ),
)
operator(
    "outboard.Quantile",
    Sample(ob.median, np.median, T(3, 4), dtypes=(I32,)),
    Sample(
        partial(ob.quantile, axis=(0, 2), keepdims=True),
        partial(np.quantile, axis=(0, 2), keepdims=True),
        T(2, 3, 4),
        Given([0.1, 0.65]),
        dtypes=(F32,),
    ),
    Refusal(ob.InvalidArgumentError, r"in \[0, 1\], not 1.5", partial(ob.quantile, q=1.5), T(3)),
)
