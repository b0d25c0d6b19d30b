import numpy as np

import outboard as ob
from support.table import Refusal, Sample, T, node, operator


def piece(position, *split, **attributes):
    inputs = [np.array(value) for value in (position, *split)]
    return lambda x: node("outboard.Piece", **attributes)(x, *inputs)


operator(
    "outboard.Piece",
    Sample(piece(1, axis=1, keepdims=0), lambda x: x[:, 1], T(2, 3)),
    Sample(piece(-1, 2), lambda x: x[4:], T(5, 2)),
    Sample(piece(1, [1, 3, 1]), lambda x: x[1:4], T(5)),
    Refusal(ob.ShapeError, r"into parts of \[0\]", piece(0, 0), T(5)),
    Refusal(ob.ShapeError, r"into parts of \[1, 3\]", piece(0, [1, 3]), T(5)),
    Refusal(ob.IndexOutOfRangeError, "out of range for 3 parts", piece(3, 2), T(5)),
)
