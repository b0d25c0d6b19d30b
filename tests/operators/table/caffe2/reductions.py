from functools import partial

import numpy as np
from numpy.linalg import norm

import outboard as ob
from support.table import F32, I32, Given, Refusal, Sample, T, node, operator

LARGEST = np.finfo(F32).max

for name, reference, of_nothing in [
    ("ReduceSum", np.sum, 0),
    ("ReduceMean", np.mean, 0),
    ("ReduceMax", np.max, -LARGEST),
    ("ReduceMin", np.min, LARGEST),
    ("ReduceL1", lambda x, axis: abs(x).sum(axis), 0),
    ("ReduceL2", norm, 0),
]:
    reduce = partial(node, f"caffe2.{name}")
    operator(
        f"caffe2.{name}",
        Sample(reduce(axes=(2, 0), keepdims=0), partial(reference, axis=(2, 0)), T(2, 3, 4)),
        Sample(
            reduce(),
            lambda x, fill=of_nothing: np.full((1, 1), fill, F32),
            np.zeros((0, 3), F32),
            dtypes=[F32],
        ),
    )


def of_prefixes(reference, rows, lengths):
    return np.array([reference(row[:n]) if n else 0 for row, n in zip(rows, lengths, strict=True)])


LENGTHS = np.int32([2, 0, 4])
for name, reference in [("Sum", np.sum), ("Mean", np.mean), ("Max", np.max)]:
    front, back = (partial(node, f"caffe2.Reduce{end}{name}") for end in ("Front", "Back"))
    prefixes = partial(of_prefixes, reference)
    operator(
        f"caffe2.ReduceFront{name}",
        Sample(front(num_reduce_dim=2), partial(reference, axis=(0, 1)), T(2, 3, 4)),
        Sample(front(), lambda x, n, prefixes=prefixes: prefixes(x.T, n), T(4, 3), LENGTHS),
        Sample(front(), lambda x: np.zeros(3), T(0, 3), gradient=False),
        Refusal(ob.ShapeError, "cannot reduce 3 axes", front(num_reduce_dim=3), T(2, 3)),
        Refusal(ob.ShapeError, "one length for each", front(), T(4, 2), LENGTHS),
    )
    operator(
        f"caffe2.ReduceBack{name}",
        Sample(back(num_reduce_dim=2), partial(reference, axis=(1, 2)), T(2, 3, 4)),
        Sample(back(), prefixes, T(3, 4), LENGTHS),
        Refusal(ob.InvalidArgumentError, r"length 4 is not in \[0, 3\]", back(), T(3, 3), LENGTHS),
    )

for name, axis in [("caffe2.RowwiseMax", 2), ("caffe2.ColwiseMax", 1)]:
    operator(
        name,
        Sample(node(name), partial(np.max, axis=axis), T(2, 3, 4)),
        Refusal(ob.ShapeError, "rank 3", node(name), T(2, 3)),
    )

for name, reference in [("caffe2.ArgMax", np.argmax), ("caffe2.ArgMin", np.argmin)]:
    operator(
        name,
        Sample(node(name), partial(reference, axis=-1, keepdims=True), T(3, 9), dtypes=[I32]),
        Sample(node(name, axis=0, keepdims=0), partial(reference, axis=0), T(3, 4), gradient=False),
    )

operator(
    "caffe2.SumElements",
    Sample(node("caffe2.SumElements"), np.sum, T(2, 3)),
    Sample(node("caffe2.SumElements", average=1), np.mean, T(2, 3)),
)
operator(
    "caffe2.SumSqrElements",
    Sample(node("caffe2.SumSqrElements", average=1), lambda x: np.mean(x**2), T(2, 3)),
)
operator(
    "caffe2.LpNorm",
    Sample(node("caffe2.LpNorm"), lambda x: norm(x)[None] ** 2, T(2, 3)),
    Sample(node("caffe2.LpNorm", p=1, average=1), lambda x: abs(x).mean()[None], T(2, 3)),
    Refusal(ob.GraphError, "must be 1 or 2", node("caffe2.LpNorm", p=3), T(2)),
)
operator(
    "caffe2.Moments",
    Sample(
        node("caffe2.Moments", 2, axes=(1,), keepdims=0), lambda x: (x.mean(1), x.var(1)), T(2, 5)
    ),
    Sample(node("caffe2.Moments", 2), lambda x: (np.zeros(1), np.zeros(1)), T(0), gradient=False),
)

for name, order in [("caffe2.Normalize", 2), ("caffe2.NormalizeL1", 1)]:
    operator(
        name,
        Sample(node(name, axis=0), lambda x, order=order: x / norm(x, order, axis=0), T(3, 4)),
        Sample(node(name), np.sign, Given([[0, 0], [0, -3]]), gradient=False),
    )
