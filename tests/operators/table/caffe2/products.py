import numpy as np

import outboard as ob
from support.table import Refusal, Sample, T, node, operator

operator(
    "caffe2.FC",
    Sample(
        node("caffe2.FC"), lambda x, w, b: x.reshape(2, 12) @ w.T + b, T(2, 3, 4), T(5, 12), T(5)
    ),
    Sample(
        node("caffe2.FC", axis=-1, axis_w=2),
        lambda x, w, b: x @ w.reshape(6, 4).T + b,
        T(2, 3, 4),
        T(2, 3, 4),
        T(6),
    ),
    Refusal(ob.ShapeError, "each of 5 outputs", node("caffe2.FC"), T(2, 3), T(5, 3), T(3)),
    Refusal(ob.ShapeError, "3 != 4", node("caffe2.FC"), T(2, 3), T(5, 4), T(5)),
)
operator(
    "caffe2.FCTransposed",
    Sample(
        node("caffe2.FCTransposed", axis=0),
        lambda x, w, b: x.ravel() @ w + b,
        T(2, 3),
        T(6, 4),
        T(4),
    ),
)
operator(
    "caffe2.MatMul",
    Sample(
        node("caffe2.MatMul", axis_a=2, trans_a=1, trans_b=1),
        lambda a, b: a.reshape(6, 4).T @ b.reshape(5, 6).T,
        T(2, 3, 4),
        T(5, 2, 3),
    ),
)
operator(
    "caffe2.BatchMatMul",
    Sample(
        node("caffe2.BatchMatMul", trans_a=1, broadcast=1),
        lambda a, b: a.mT @ b,
        T(2, 1, 4, 3),
        T(3, 4, 2),
    ),
    Sample(node("caffe2.BatchMatMul", trans_b=1), lambda a, b: np.array([a @ b]), T(3), T(3)),
    Refusal(ob.ShapeError, "broadcast=1", node("caffe2.BatchMatMul"), T(2, 3, 3), T(1, 3, 3)),
)
