import outboard as ob
from support.table import Refusal, Sample, T, node, operator

DISTANCE = node("caffe2.SquaredL2Distance")
operator(
    "caffe2.SquaredL2Distance",
    Sample(DISTANCE, lambda x, y: ((x - y) ** 2).sum((1, 2)) / 2, T(2, 3, 4), T(2, 3, 4)),
    Sample(DISTANCE, lambda x, y: (x - y) ** 2 / 2, T(3), T(3)),
    Refusal(ob.ShapeError, "equal shapes", DISTANCE, T(2, 3), T(3)),
)
