import numpy as np

import outboard as ob
from support.table import Refusal, Sample, T, operator

operator(
    "outboard.Vmap",
    Sample(
        ob.vmap(lambda x, w: ob.tanh(x @ w), in_axes=(-1, None)),
        lambda x, w: np.tanh(x.T @ w),
        T(3, 5),
        T(3, 2),
    ),
    Refusal(ob.ShapeError, "different lengths: 3 and 4", ob.vmap(ob.add), T(3), T(4)),
    Refusal(ob.ShapeError, "axis 1 is out of range", ob.vmap(ob.sin, in_axes=1), T(3)),
)
