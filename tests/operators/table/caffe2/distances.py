import numpy as np
from scipy.spatial.distance import cdist

import outboard as ob
from support.table import Refusal, Sample, T, node, operator

DISTANCE = node("caffe2.SquaredL2Distance")
operator(
    "caffe2.SquaredL2Distance",
    Sample(DISTANCE, lambda x, y: ((x - y) ** 2).sum((1, 2)) / 2, T(2, 3, 4), T(2, 3, 4)),
    Sample(DISTANCE, lambda x, y: (x - y) ** 2 / 2, T(3), T(3)),
    Refusal(ob.ShapeError, "equal shapes", DISTANCE, T(2, 3), T(3)),
)

operator(
    "caffe2.L1Distance",
    Sample(node("caffe2.L1Distance"), lambda x, y: abs(x - y).sum(1), T(3, 4), T(3, 4)),
)
operator(
    "caffe2.DotProduct",
    Sample(node("caffe2.DotProduct"), lambda x, y: np.diag(x @ y.T), T(3, 4), T(3, 4)),
    Sample(node("caffe2.DotProduct"), np.multiply, T(3), T(3)),
)

COSINE = node("caffe2.CosineSimilarity")
operator(
    "caffe2.CosineSimilarity",
    Sample(COSINE, lambda x, y: 1 - np.diag(cdist(x, y, "cosine")), T(3, 4), T(3, 4)),
    Sample(COSINE, lambda x, y: np.zeros(1), np.zeros((1, 3), np.float32), T(1, 3)),
)
