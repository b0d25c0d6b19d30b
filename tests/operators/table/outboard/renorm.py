from functools import partial

import numpy as np

import outboard as ob
from support.table import FLOATS, Given, Refusal, Sample, T, operator


def renorm(x, p, axis, max_norm):
    slices = np.moveaxis(x, axis, 0)
    scaled = [s * min(1, max_norm / np.linalg.norm(s.ravel(), p)) for s in slices]
    return np.moveaxis(np.array(scaled), 0, axis)


def sample(x, p, axis, max_norm, **options):
    settings = {"p": p, "axis": axis, "max_norm": max_norm}
    return Sample(partial(ob.renorm, **settings), partial(renorm, **settings), x, **options)


def refusal(message, p=1, axis=0, max_norm=1):
    function = partial(ob.renorm, p=p, axis=axis, max_norm=max_norm)
    return Refusal(ob.InvalidArgumentError, message, function, T(2, 3))


operator(
    "outboard.Renorm",
    sample(T(2, 5, 3), 2, 1, 2.5, dtypes=FLOATS),
    sample(T(3, 4), 0.5, -1, 7.0),
    sample(T(4, 3), np.inf, 0, 1.5),
    sample(T(6), 3, 0, 1),
    sample(Given([[1e20, 1e20], [3e38, -3e38], [0, 0]]), 2, 0, 1, gradient=False),
    refusal("axis 2 is out of range", axis=2),
    refusal("p must be above 0, not 0", p=0),
    refusal("p must be above 0, not nan", p=np.nan),
    refusal("p must have one element", p=[1, 2]),
    refusal("max_norm must be 0 or more, not -1", max_norm=-1),
)
