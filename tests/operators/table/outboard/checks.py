import numpy as np

import outboard as ob
from support.table import INTEGERS, Given, Refusal, Sample, node, operator


def below_four(indices):
    return node("outboard.CheckIndices")(indices, 4)


operator(
    "outboard.CheckIndices",
    Sample(below_four, np.int64, Given([[0, 3], [2, 2]]), dtypes=INTEGERS),
    Refusal(ob.IndexOutOfRangeError, "index 4 is out of range", below_four, np.array([0, 4])),
    Refusal(ob.IndexOutOfRangeError, "index -1 is out of range", below_four, np.array([-1])),
    Refusal(ob.DtypeError, "an integer index", below_four, np.array([1.0])),
)
