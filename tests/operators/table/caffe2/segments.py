from functools import partial

import numpy as np

import outboard as ob
from support.table import F16, F32, I32, Refusal, Sample, T, node, operator

LENGTHS = np.int32([0, 2, 0, 0, 3, 1, 0])
SORTED_IDS = np.int32([1, 1, 4, 4, 4, 5])
INDICES = np.int64([3, 0, 0, 2, 3, 1])
NONE = np.int32([])


def runs(x, lengths):
    return np.split(x, np.cumsum(lengths)[:-1])


def reduce_each(reduce, groups):
    return np.stack([reduce(rows, axis=0) if len(rows) else rows.sum(0) for rows in groups])


def by_lengths(reduce, x, lengths):
    return reduce_each(reduce, runs(x, lengths))


def by_indices(reduce, table, indices, lengths):
    return by_lengths(reduce, table[indices], lengths)


def by_ids(reduce, x, ids, count=None):
    return reduce_each(reduce, [x[ids == k] for k in range(count or ids.max() + 1)])


def weighted(x, weights, lengths):
    return by_lengths(np.sum, x * weights[:, None], lengths)


for name, reduce in [("Sum", np.sum), ("Mean", np.mean), ("Max", np.max)]:
    function = node(f"caffe2.Lengths{name}")
    operator(
        f"caffe2.Lengths{name}",
        Sample(function, partial(by_lengths, reduce), T(6, 2), LENGTHS),
        Sample(function, lambda x, lengths: x, T(0, 2), NONE, gradient=False),
        Refusal(ob.InvalidArgumentError, "add up to 6, but there are 5", function, T(5), LENGTHS),
        Refusal(ob.InvalidArgumentError, "add up to 2, but", function, T(0), np.int32([2])),
        Refusal(ob.InvalidArgumentError, "length -1 is not", function, T(2), np.int32([3, -1])),
        Refusal(ob.ShapeError, "no lengths for the 2 rows", function, T(2), NONE),
        Refusal(ob.ShapeError, "a tensor with rows", function, T(), LENGTHS),
        Refusal(ob.DtypeError, "integer lengths", function, T(2), T(2)),
    )

for name, reduce in [("Sum", np.sum), ("Mean", np.mean)]:
    sparse = node(f"caffe2.SparseLengths{name}")
    operator(
        f"caffe2.SparseLengths{name}",
        Sample(sparse, partial(by_indices, reduce), T(4, 2), INDICES, LENGTHS),
        Sample(
            sparse,
            lambda table, *rest, reduce=reduce: by_indices(reduce, table.astype(F32), *rest),
            *(T(4, dtype=F16), INDICES, LENGTHS),
        ),
        Refusal(ob.IndexOutOfRangeError, "index 3 is out of", sparse, T(3), INDICES, LENGTHS),
    )
    ordered = node(f"caffe2.SortedSegment{name}")
    operator(
        f"caffe2.SortedSegment{name}",
        Sample(ordered, partial(by_ids, reduce), T(6, 2), SORTED_IDS),
        Refusal(ob.InvalidArgumentError, "0 is out of order", ordered, T(2), np.int32([1, 0])),
        Refusal(ob.ShapeError, "a row for each of 6", ordered, T(5), SORTED_IDS),
    )
    unordered = partial(node, f"caffe2.UnsortedSegment{name}")
    operator(
        f"caffe2.UnsortedSegment{name}",
        Sample(unordered(), partial(by_ids, reduce), T(6, 2), INDICES),
        Sample(unordered(num_segments=6), partial(by_ids, reduce, count=6), T(6), INDICES),
        Refusal(ob.IndexOutOfRangeError, "id 3 is out", unordered(num_segments=3), T(6), INDICES),
        Refusal(ob.IndexOutOfRangeError, "id -2 is out", unordered(), T(1), np.int32([-2])),
        Refusal(ob.InvalidArgumentError, "at least 0", unordered(num_segments=-2), T(6), INDICES),
    )

WEIGHTED = node("caffe2.LengthsWeightedSum")
operator(
    "caffe2.LengthsWeightedSum",
    Sample(WEIGHTED, weighted, T(6, 2), T(6), LENGTHS),
    Refusal(ob.ShapeError, "the weights must have", WEIGHTED, T(6, 2), T(2), LENGTHS),
)
operator(
    "caffe2.SparseLengthsWeightedSum",
    Sample(
        node("caffe2.SparseLengthsWeightedSum", grad_on_weights=1),
        lambda table, weights, indices, lengths: weighted(table[indices], weights, lengths),
        *(T(4, 2), T(6), INDICES, LENGTHS),
    ),
)

exact = partial(Sample, dtypes=[I32])
TO_LENGTHS = node("caffe2.SegmentIdsToLengths")
operator(
    "caffe2.SegmentIdsToLengths",
    exact(TO_LENGTHS, lambda ids: LENGTHS[:-1], SORTED_IDS),
    exact(TO_LENGTHS, lambda ids, data: LENGTHS, SORTED_IDS[:, None], T(7, 2)),
    exact(TO_LENGTHS, np.copy, NONE),
)
operator(
    "caffe2.LengthsToSegmentIds",
    exact(node("caffe2.LengthsToSegmentIds"), lambda lengths: SORTED_IDS, LENGTHS),
    exact(node("caffe2.LengthsToSegmentIds"), np.copy, NONE),
)
operator(
    "caffe2.LengthsRangeFill",
    exact(node("caffe2.LengthsRangeFill"), lambda lengths: np.int32([0, 1, 0, 1, 2, 0]), LENGTHS),
)
operator(
    "caffe2.LengthsToRanges",
    exact(
        node("caffe2.LengthsToRanges"),
        lambda lengths: np.int32([[0, 2], [2, 0], [2, 3]]),
        np.int32([2, 0, 3]),
    ),
)
TO_SHAPE = node("caffe2.LengthsToShape")
operator(
    "caffe2.LengthsToShape",
    exact(TO_SHAPE, lambda lengths: np.int32([3, 5]), np.int32([5, 5, 5])),
    Refusal(ob.InvalidArgumentError, "length 4 differs", TO_SHAPE, np.int32([5, 4])),
    Refusal(ob.ShapeError, "at least one", TO_SHAPE, NONE),
)
operator(
    "caffe2.LengthsTile",
    Sample(node("caffe2.LengthsTile"), partial(np.repeat, axis=0), T(7, 2), LENGTHS),
    Refusal(ob.ShapeError, "the lengths must have", node("caffe2.LengthsTile"), T(6), LENGTHS),
)


def pack(lengths, x, width, padding=0.0):
    packed = np.full((len(lengths), width, *x.shape[1:]), padding)
    for target, rows in zip(packed, runs(x, lengths), strict=True):
        target[: len(rows)] = rows[:width]
    return packed


def unpack(lengths, packed):
    return np.concatenate([rows[:n] for rows, n in zip(packed, lengths, strict=True)])


operator(
    "caffe2.PackSegments",
    Sample(node("caffe2.PackSegments"), partial(pack, width=3), LENGTHS, T(6, 2)),
    Sample(
        node("caffe2.PackSegments", 2, max_length=2, pad_minf=1, return_presence_mask=1),
        lambda lengths, x: (pack(lengths, x, 2, -np.inf), np.arange(2) < lengths[:, None]),
        *(LENGTHS, T(6)),
        gradient=False,
    ),
    Refusal(ob.InvalidArgumentError, "add up to 6", node("caffe2.PackSegments"), LENGTHS, T(7)),
)
unpacking = partial(node, "caffe2.UnpackSegments")
operator(
    "caffe2.UnpackSegments",
    Sample(unpacking(), unpack, LENGTHS, T(7, 4, 2)),
    Sample(unpacking(max_length=2), unpack, LENGTHS, T(7, 2)),
    Refusal(ob.InvalidArgumentError, r"3 is not in \[0, 2\]", unpacking(), LENGTHS, T(7, 2)),
    Refusal(ob.ShapeError, "max_length 3", unpacking(max_length=3), LENGTHS, T(7, 2)),
    Refusal(ob.ShapeError, "needs a tensor of", unpacking(), LENGTHS, T(7)),
)
