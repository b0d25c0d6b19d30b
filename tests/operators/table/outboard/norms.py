"""There are property tests too, in tests/sdk/test_linear.py."""

from functools import partial

import numpy as np

import outboard as ob
from support.table import FLOATS, I32, Given, Refusal, Sample, T, operator


def norm(x, dtypes=FLOATS, **arguments):
    return Sample(
        partial(ob.norm, **arguments), partial(np.linalg.norm, **arguments), x, dtypes=dtypes
    )


operator(
    "outboard.Norm",
    norm(Given([[3, 0], [0, -4]]), dtypes=(I32, *FLOATS)),
    norm(T(3, 4), ord=3, axis=0, keepdims=True),
    norm(T(3, 4), ord=-0.5, axis=1),
    norm(T(3, 4), ord=np.inf),
    Refusal(ob.InvalidArgumentError, "ord=2 is not supported", partial(ob.norm, ord=2), T(2, 2)),
    Refusal(ob.InvalidArgumentError, "ord=nan", partial(ob.norm, ord=np.nan), T(2)),
    Refusal(ob.GraphError, "'nuc'", partial(ob.norm, ord="nuc"), T(2, 2)),
    Refusal(ob.ShapeError, "no norm of order 'fro' over 1", partial(ob.norm, ord="fro"), T(2)),
)
