import numpy as np

import outboard as ob
from support.table import ALL, F32, F64, Refusal, Sample, T, operator


def like_numpy(expression, *inputs, **options):
    """`expression` takes a module, ob or np, and then the inputs."""
    return Sample(
        lambda *xs: expression(ob, *xs), lambda *xs: expression(np, *xs), *inputs, **options
    )


def scattering(key, mode, *inputs, **options):
    def reference(x, values):
        y = x.copy()
        if mode == "set":
            y[key] = values
        else:
            {"add": np.add, "max": np.maximum, "min": np.minimum}[mode].at(y, key, values)
        return y

    return Sample(lambda x, values: ob.scatter(x, key, values, mode), reference, *inputs, **options)


operator(
    "outboard.Tile",
    like_numpy(lambda m, x: m.tile(x, (2, 1, 3)), T(2, 2)),
    like_numpy(lambda m, x: m.tile(x, 2), T(2, 3)),
    Refusal(ob.ShapeError, "0 or more", lambda x: ob.tile(x, -1), T(2)),
)
operator(
    "outboard.Repeat",
    like_numpy(lambda m, x: m.repeat(x, 2), T(2, 3)),
    like_numpy(lambda m, x, counts: m.repeat(x, counts, -1), T(2, 4), np.int32([0, 3, 1, 0])),
    Refusal(ob.InvalidArgumentError, "element -1 times", ob.repeat, T(2), np.int64([2, -1])),
    Refusal(ob.InvalidArgumentError, "cannot repeat", ob.repeat, T(4), np.full(4, 2**62)),
    Refusal(ob.ShapeError, "one for each", ob.repeat, T(3), np.int64([1, 1])),
)
operator(
    "outboard.Roll",
    like_numpy(lambda m, x: m.roll(x, -2), T(2, 3)),
    like_numpy(lambda m, x: m.roll(x, (1, 7), (0, -1)), T(2, 3)),
    Refusal(ob.ShapeError, "cannot pair", lambda x: ob.roll(x, (1, 2, 3), (0, 1)), T(2, 3)),
)
operator(
    "outboard.Diagonal",
    like_numpy(lambda m, x: m.diagonal(x, -1, 2, 0), T(3, 2, 4)),
    Refusal(ob.ShapeError, "twice", lambda x: ob.diagonal(x, 0, 1, -1), T(2, 2)),
)
operator(
    "outboard.Diag",
    like_numpy(lambda m, x: m.diag(x, -2), T(3)),
    like_numpy(lambda m, x: m.diag(x, 1), T(3, 4)),
    Refusal(ob.ShapeError, "rank 1 or 2", ob.diag, T(2, 2, 2)),
)
operator(
    "outboard.Linspace",
    like_numpy(lambda m, start, stop: m.linspace(start, stop, 4), T(), T(2)),
    like_numpy(lambda m: m.linspace(0.1, 1, 7, False, dtype=F64), dtypes=[F64]),
    like_numpy(lambda m: m.linspace(-5, 5, 4, dtype=np.int8), dtypes=[F32]),
    Refusal(ob.InvalidArgumentError, "negative", lambda: ob.linspace(0, 1, -1)),
)
operator(
    "outboard.Sort",
    like_numpy(lambda m, x: m.sort(x, 0), T(5, 2), dtypes=ALL),
    Sample(lambda x: ob.sort(x, None, descending=True), lambda x: -np.sort(-x, None), T(2, 3)),
    Refusal(ob.ShapeError, "axis -1 is out of range", ob.sort, T()),
)
operator(
    "outboard.ArgSort",
    Sample(
        lambda x: (ob.argsort(x), ob.argsort(x, descending=True)),
        lambda _: ([4, 0, 2, 1, 3], [1, 3, 0, 2, 4]),
        np.float32([0, np.nan, -0.0, np.nan, -np.inf]),
    ),
)
operator(
    "outboard.Scatter",
    *(scattering(np.s_[::-2, [2, 0, 2]], mode, T(3, 4), T(3)) for mode in ("set", "add", "max")),
    scattering(np.s_[1, 1:], "min", T(3, 4), T(3)),
    scattering(np.array([True, False, True]), "set", T(3, 2), T(), dtypes=ALL),
    Refusal(ob.ShapeError, r"selection of shape \[2\]", ob.scatter, T(3), np.int64([0, 1]), T(3)),
    Refusal(ob.IndexOutOfRangeError, "index 3", ob.scatter, T(3), np.int64([0, 3]), T(2)),
    Refusal(
        ob.DtypeError, "300 is out of range", lambda x: ob.scatter(x, 0, 300), T(2, dtype="i1")
    ),
    Refusal(ob.GraphError, "'mode' must be", lambda x: ob.scatter(x, 0, 1, "mul"), T(2)),
)
