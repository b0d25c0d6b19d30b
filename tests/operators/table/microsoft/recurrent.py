import numpy as np

import outboard as ob
from support.ort import agreement, scales, unsigned
from support.table import Refusal, T, node, operator

LSTM = "microsoft.DynamicQuantizeLSTM"


def layer(directions):
    return T(5, 1, 3), unsigned(directions, 3, 8), unsigned(directions, 2, 8)


def grids(*shape):
    return [scales(*shape), np.full(shape, 128, np.uint8)] * 2


operator(
    LSTM,
    agreement(LSTM, *layer(1), *[None] * 5, *grids(1), hidden_size=2),
    agreement(
        LSTM,
        *(*layer(2), T(2, 16), None, T(2, 1, 2), T(2, 1, 2), T(2, 6), *grids(2, 8)),
        outputs=3,
        hidden_size=2,
        direction="bidirectional",
    ),
    Refusal(
        ob.ShapeError, "each direction or column", node(LSTM), *layer(1), *[None] * 5, *grids(8)
    ),
)
