import numpy as np

import outboard as ob
from support.table import Refusal, Sample, T, node, operator


def dropping(x, positions):
    node("outboard.CheckUnused", 0, used=1)(kept := -x, x[positions] * 2)
    return kept


operator(
    "outboard.CheckUnused",
    Sample(dropping, lambda x, _: -x, T(3), np.array([2, 0])),
    Refusal(ob.IndexOutOfRangeError, "index 3 is out of range", dropping, T(3), np.array([3])),
)
