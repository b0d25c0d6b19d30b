import collections
import fractions
import math

import numpy as np

import outboard as ob
from support.table import ALL, F32, F64, I32, I64, Given, Refusal, Sample, T, node, operator

REDUCTIONS = {
    "none": lambda group: group[-1],
    "add": sum,
    "mul": math.prod,
    "max": max,
    "min": min,
    "mean": lambda group: sum(map(fractions.Fraction, group)) / len(group),
}


def scattered(x, writes, reduction):
    """Reduces each element with the values that (place, value) pairs write to it."""
    groups = collections.defaultdict(list)
    for place, value in writes:
        groups[np.arange(x.size).reshape(x.shape)[place]].append(value.item())
    y = x.copy()
    for position, group in groups.items():
        result = REDUCTIONS[reduction]([x.flat[position].item(), *group])
        y.flat[position] = float(result) if x.dtype == F64 else math.floor(result)
    return y


def scatter_elements(name, reduction, *inputs, **options):
    def reference(x, indices, updates):
        writes = [((row, indices[row, k]), u) for (row, k), u in np.ndenumerate(updates)]
        return scattered(x, writes, reduction)

    return Sample(node(name, axis=1, reduction=reduction), reference, *inputs, **options)


def scatter_nd(reduction, *inputs):
    def reference(x, indices, updates):
        writes = [((*indices[k], *rest), u) for (k, *rest), u in np.ndenumerate(updates)]
        return scattered(x, writes, reduction)

    return Sample(node("ScatterND", reduction=reduction), reference, *inputs)


def written_from(cache, update, starts=(0, 0)):
    cache = cache.copy()
    for item, start in enumerate(starts):
        cache[item, :, (start + np.arange(2)) % 4] = update[item].swapaxes(0, 1)
    return cache


def reversed_columns(x, lengths):
    return np.stack([np.r_[x[:n, k][::-1], x[n:, k]] for k, n in enumerate(lengths)], 1)


def top(k, sign):
    def reference(x, *_):
        positions = np.argsort(sign * x.astype(object), stable=True)[..., :k]
        return np.take_along_axis(x, positions, -1), positions

    return reference


COLUMNS = np.int64([[1, -3, 1, 1, 1, 0], [3, 2, 3, 0, 3, 2]])
TUPLES = np.int64([[1, 0], [0, 2], [-1, 0], [1, 0]])
operator(
    "onnx.GatherND",
    Sample(node("GatherND"), lambda x, i: x[tuple(i.T)], T(2, 3, 2), TUPLES),
    Sample(
        node("GatherND", batch_dims=1), lambda x, i: x[range(4), *i.T], T(4, 2, 3), np.int32(TUPLES)
    ),
    Refusal(ob.ShapeError, "cannot index", node("GatherND"), T(2), TUPLES),
    Refusal(ob.IndexOutOfRangeError, "index 2", node("GatherND"), T(3, 2), TUPLES),
)
operator(
    "onnx.ScatterElements",
    *(scatter_elements("ScatterElements", r, T(3, 4), COLUMNS, T(2, 6)) for r in REDUCTIONS),
    scatter_elements("ScatterElements", "mul", T(1, 4), COLUMNS[:1], Given([[2, 0, 3, 1, -1, 0]])),
    scatter_elements(
        "ScatterElements",
        "mean",
        *(T(2, 4, low=2**62, high=2**63), COLUMNS, T(2, 6, low=-(2**63), high=-(2**62))),
        dtypes=[I64],
    ),
    Refusal(ob.ShapeError, "the updates", node("ScatterElements"), T(4, 6), COLUMNS, T(2, 1)),
    Refusal(ob.IndexOutOfRangeError, "index 3", node("ScatterElements"), T(3, 6), COLUMNS, T(2, 6)),
)
operator("onnx.Scatter", scatter_elements("Scatter", "none", T(2, 4), COLUMNS, T(2, 6), dtypes=ALL))
operator(
    "onnx.ScatterND",
    *(scatter_nd(r, T(2, 3, 2), TUPLES, T(4, 2)) for r in ("none", "mul", "mean")),
    scatter_nd("add", T(3), TUPLES[:, :0], T(4, 3)),
    Refusal(ob.ShapeError, r"shape \[4, 2\]", node("ScatterND"), T(2, 3, 2), TUPLES, T(4)),
)
CACHE, UPDATE = T(2, 3, 4, 2), T(2, 3, 2, 2)
operator(
    "onnx.TensorScatter",
    Sample(node("TensorScatter"), written_from, CACHE, UPDATE),
    Sample(node("TensorScatter", mode="circular"), written_from, CACHE, UPDATE, np.int64([7, 1])),
    Refusal(
        ob.IndexOutOfRangeError,
        "position 4",
        node("TensorScatter"),
        CACHE,
        UPDATE,
        np.int64([3, 1]),
    ),
    Refusal(ob.ShapeError, "an update of", node("TensorScatter"), UPDATE, CACHE),
)
operator(
    "onnx.ReverseSequence",
    Sample(node("ReverseSequence"), reversed_columns, T(4, 3, 2), np.int64([3, 0, 4])),
    Refusal(
        ob.InvalidArgumentError, "to 4, not 5", node("ReverseSequence"), T(4, 1), np.int64([5])
    ),
)
operator(
    "onnx.Trilu",
    Sample(node("Trilu"), np.triu, T(2, 3, 4), dtypes=ALL),
    Sample(ob.tril, np.tril, T(4, 3), np.int64(-1)),
    Refusal(ob.ShapeError, "needs a matrix", ob.tril, T(3)),
)
operator(
    "onnx.NonZero",
    Sample(
        ob.nonzero, np.nonzero, Given([[0, 2, 0], [1, 0, -1]]), dtypes=[I32, F32], gradient=False
    ),
    Sample(node("NonZero"), lambda _: np.zeros((0, 1), I64), np.float32(np.nan)),
    Refusal(ob.ShapeError, "no coordinates", ob.nonzero, T()),
)
operator(
    "onnx.Compress",
    Sample(node("Compress", axis=-1), lambda x, c: x.compress(c, -1), T(2, 4), COLUMNS[0, :3] > 0),
    Sample(node("Compress"), lambda x, c: x.compress(c), T(2, 3), COLUMNS[0] > 0),
    Refusal(ob.IndexOutOfRangeError, "index 4", node("Compress"), T(4), COLUMNS[0] > 0),
)
operator(
    "onnx.TopK",
    Sample(lambda x: ob.top_k(x, 3), top(3, -1), T(2, 5)),
    Sample(lambda x: ob.top_k(x, 1), top(1, -1), T(4, 9), dtypes=ALL),
    Sample(node("TopK", 2, largest=0), top(4, 1), T(2, 9), np.int64([4]), dtypes=[I32]),
    Refusal(ob.ShapeError, "cannot take 4 elements", lambda x: ob.top_k(x, 4), T(3)),
)
operator("onnx.TopK@9", Sample(node("TopK@9", 2, k=2), top(2, -1), T(2, 5)))
operator(
    "onnx.Unique",
    Sample(
        node("Unique", 4), lambda x: np.unique(x.ravel(), True, True, True), T(3, 4), gradient=False
    ),
    Sample(
        node("Unique", 4, axis=1),
        lambda x: np.unique(x, True, True, True, axis=1),
        T(5, 40, low=0),
        dtypes=[I32],
    ),
    Sample(
        node("Unique", 4, sorted=0),
        lambda _: ([7, 2, 5], [0, 1, 3], [0, 1, 0, 2, 1, 0], [3, 2, 1]),
        np.int64([7, 2, 7, 5, 2, 7]),
    ),
)
