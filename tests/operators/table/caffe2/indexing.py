import numpy as np

import outboard as ob
from support.table import F32, I32, I64, Refusal, Sample, T, node, operator


def c2(name, outputs=1, **arguments):
    return node(f"caffe2.{name}", outputs, **arguments)


def row_by_row(x, indices):
    return np.stack([row[picks] for row, picks in zip(x, indices, strict=True)])


def assigned(x, indices, slices):
    x = x.copy()
    for index, row in zip(indices, slices.reshape(len(indices), -1), strict=True):
        x[index] = row
    return x


def weighted_sum(x, weight, indices, *terms):
    x = x.copy()
    for index in indices:
        x[index] *= weight
    for slices, factor in zip(terms[::2], terms[1::2], strict=True):
        np.add.at(x, indices, slices * factor)
    return x


def dense(rows):
    return lambda indices, values, *_: np.eye(rows)[indices].T @ values


def two_largest_of_columns(x):
    positions = np.argsort(-x, 0, stable=True)[:2]
    return np.take_along_axis(x, positions, 0), positions, (positions * 3 + np.arange(3)).ravel()


def unique(x):
    values, inverse = np.unique(x, return_inverse=True)
    return values, np.int32(inverse)


REPEATING = np.int32([2, 0, 2])
operator(
    "caffe2.Gather",
    Sample(c2("Gather"), lambda x, i: x[i], T(3, 2), np.int32([[0, -1], [1, 1]])),
    Sample(
        c2("Gather", axis=1, match_outer=1), row_by_row, T(2, 2, 3), T(2, 1, 4, low=0, dtype=I64)
    ),
    Sample(c2("Gather"), lambda x, _: x, T(0, 2), np.int32([0])),
    Refusal(ob.IndexOutOfRangeError, "index -1", c2("Gather", axis=1), T(2, 2), np.int32([-1])),
    Refusal(
        ob.ShapeError, "must be equal", c2("Gather", axis=1, match_outer=1), T(2, 3), REPEATING
    ),
)
operator(
    "caffe2.BatchGather",
    Sample(c2("BatchGather"), lambda x, i: x[:, i], T(2, 3, 2), REPEATING),
    Sample(c2("BatchGather", match_outer=1), row_by_row, T(2, 2), T(2, 3, low=0, dtype=I32)),
)
operator(
    "caffe2.BooleanMask",
    Sample(c2("BooleanMask", 2), lambda x, m: (x[m], *m.nonzero()), T(3, 2), REPEATING > 0),
    Refusal(ob.ShapeError, r"shape \[2\]", c2("BooleanMask"), T(2), REPEATING > 0),
    Refusal(ob.DtypeError, "mask of bools", c2("BooleanMask"), T(3), REPEATING),
)
operator(
    "caffe2.OneHot",
    Sample(c2("OneHot"), lambda i, n: np.eye(n, dtype=F32)[i], REPEATING, np.int64(4)),
    Refusal(ob.IndexOutOfRangeError, "index 2", c2("OneHot"), REPEATING, np.int64(2)),
)
operator(
    "caffe2.ScatterAssign",
    Sample(c2("ScatterAssign"), assigned, T(4, 2), REPEATING, T(6)),
    Refusal(ob.ShapeError, "is not 3 rows", c2("ScatterAssign"), T(4, 2), REPEATING, T(3, 1)),
    Refusal(ob.IndexOutOfRangeError, "index 2", c2("ScatterAssign"), T(2), REPEATING, T(3)),
)
operator(
    "caffe2.ScatterWeightedSum",
    Sample(
        c2("ScatterWeightedSum"),
        weighted_sum,
        *(T(4, 2), T(1, high=0), REPEATING, T(3, 2), T(), T(3, 2), T(1)),
    ),
    Refusal(ob.GraphError, "its weight", c2("ScatterWeightedSum"), T(4), T(), REPEATING, T(3)),
)
operator(
    "caffe2.SparseToDense",
    Sample(c2("SparseToDense"), dense(3), REPEATING, T(3, 2)),
    Sample(c2("SparseToDense"), dense(4), REPEATING, T(3), T(4, 1)),
    Sample(c2("SparseToDense", output_first_dim=5), dense(5), REPEATING, T(3, 2)),
    Refusal(ob.IndexOutOfRangeError, "index -2", c2("SparseToDense"), -REPEATING, T(3)),
    Refusal(ob.ShapeError, "the indices for", c2("SparseToDense"), REPEATING, T(2)),
)
operator(
    "caffe2.TopK",
    Sample(c2("TopK", 3, k=2, axis=0), two_largest_of_columns, T(4, 3)),
    Sample(
        c2("TopK", 3),
        lambda *_: (np.float32([[5, 1, 0]]), [[1, 0, -1]], [1, 0, -1]),
        *(np.float32([[1, 5]]), np.int64([3])),
    ),
    Refusal(ob.InvalidArgumentError, "at least 1", c2("TopK", 2), T(3)),
)
operator(
    "caffe2.Unique",
    Sample(c2("Unique", 2), unique, T(12), dtypes=(I32, I64)),
    Refusal(ob.ShapeError, "rank 1", c2("Unique"), T(2, 2)),
)
