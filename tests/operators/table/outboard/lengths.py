"""How traces use these operators is tested in tests/sdk/test_lengths.py."""

import numpy as np

import outboard as ob
from support.table import Refusal, Sample, T, node, operator

operator(
    "outboard.Length",
    Sample(lambda x: x * node("outboard.Length", axis=-1)(x), lambda x: x * 4, T(3, 4)),
    Refusal(ob.ShapeError, "axis 2", node("outboard.Length", axis=2), T(3, 4)),
)


def computing(operation, b):
    length, arithmetic = (
        node("outboard.Length", axis=0),
        node("outboard.Arithmetic", operation=operation),
    )
    return lambda x: x * arithmetic(length(x), b)


operator(
    "outboard.Arithmetic",
    Sample(computing("//", -2), lambda x: x * -2, T(3)),
    Sample(computing("**", -1), lambda x: x / 3, T(3)),
    Refusal(ob.StaleGraphError, "cannot compute 3 % 0", computing("%", 0), T(3)),
    Refusal(ob.StaleGraphError, "cannot compute", computing("*", 2**62), T(3)),
    Refusal(ob.StaleGraphError, "cannot compute", computing("**", 2**62), T(3)),
)


def assuming(relation):
    def body(x):
        node("outboard.Assume", 0, relation=relation)(node("outboard.Length", axis=0)(x), 3)
        return -x

    return body


operator(
    "outboard.Assume",
    Sample(assuming("<="), np.negative, T(3)),
    Refusal(ob.StaleGraphError, "3 < 3 is false", assuming("<"), T(3)),
)


def assuming_spec(x):
    node("outboard.AssumeSpec", 0, dtype=x.dtype, shape=[-1, 4])(x)
    return -x


operator(
    "outboard.AssumeSpec",
    Sample(assuming_spec, np.negative, T(3, 4)),
    Refusal(ob.StaleGraphError, r"\[\?, 4\], and got", assuming_spec, T(3, 5)),
    Refusal(ob.StaleGraphError, r"\[\?, 4\], and got", assuming_spec, T(3)),
)
