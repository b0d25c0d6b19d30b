"""Gradients through these are in tests/engine/test_control_flow.py."""

import numpy as np

import outboard as ob
from support.graphs import block, constant, op
from support.table import BOOL, I32, Refusal, Sample, T, node, operator

CHOICE = node(
    "If",
    then_branch=block("", [constant("y", [1, 2])], "y"),
    else_branch=block("", [constant("y", True)], "y"),
)
operator(
    "onnx.If",
    Sample(CHOICE, lambda _: np.array([1, 2]), np.array(True)),
    Sample(CHOICE, lambda _: np.array(True), np.array([False])),
    Refusal(ob.ShapeError, "the condition must have one element", CHOICE, T(2, dtype=BOOL)),
)

SINES = node("Loop", 2, body=block("trip going x", [op("y", "Sin", "x")], "going y trip"))
operator(
    "onnx.Loop",
    Sample(
        lambda x: SINES(np.int64(3), None, x),
        lambda x: (np.sin(np.sin(np.sin(x))), np.arange(3)),
        T(4),
        gradient=False,
    ),
    Sample(
        lambda x: SINES(np.int64(3), np.array(False), x),
        lambda x: (x, np.arange(0)),
        T(4),
        gradient=False,
    ),
    Refusal(ob.GraphError, "has 3 inputs, and got 2", SINES, np.int64(3)),
)

operator(
    "outboard.Gradient",
    Sample(lambda x: ob.grad(ob.sin(x).sum(), x), np.cos, T(3)),
    Sample(lambda x, y: ob.grad(x.sum(), y), lambda x, y: 0 * y, T(3), T(2)),
    Sample(lambda x, seed: ob.grad(x * x, x, seed), lambda x, seed: 2 * x * seed, T(3), T(3)),
    Sample(lambda x: ob.grad([x * x, x], x), lambda x: 2 * x + 1, T()),
    Refusal(ob.ShapeError, "is not a scalar", lambda x: ob.grad(x, x), T(3)),
    Refusal(ob.ShapeError, "shape of its target", lambda x, s: ob.grad(x, x, s), T(3), T(2)),
    Refusal(ob.DtypeError, "only floats", lambda x: ob.grad(x * 1.0, x), T(dtype=I32)),
)


def _presence_after(change):
    def presence(x, y):
        gradients = map(change, ob.grad((0 * x + y.detach()).sum(), [x, y]))
        return ob.stack(node("outboard.GradientsPresent", 2)(*gradients))

    return presence


operator(
    "outboard.GradientsPresent",
    *(
        Sample(_presence_after(change), lambda x, y, e=expected: np.array(e), T(3), T(3))
        for change, expected in [
            (lambda g: g, [True, False]),
            (lambda g: ob.clip(g / 2 + 3 * g, -1, 1), [True, False]),
            (lambda g: g + 1, [True, True]),
        ]
    ),
)
operator(
    "outboard.StopGradient",
    Sample(
        lambda x: ob.grad((x * ob.stop_gradient(x)).sum(), x), lambda x: x, T(3), gradient=False
    ),
)
operator(
    "outboard.Watch",
    Sample(lambda x: ob.grad((x * x).sum(), node("outboard.Watch")(x)), lambda x: 2 * x, T(3)),
)

# Its local name "%0" is one that the caller uses too.
DIFFERENCE = node("outboard.Call", body=block("a b", [op("%0", "Sub", "a b")], "%0"))
operator(
    "outboard.Call",
    Sample(lambda x, y: (z := -x) * DIFFERENCE(z, y), lambda x, y: x * (x + y), T(3), T(3)),
    Refusal(ob.GraphError, "has 2 inputs, and got 1", DIFFERENCE, T(3)),
)
operator(
    "outboard.Recompute",
    Sample(ob.recompute(lambda x: ob.sin(ob.sin(x))), lambda x: np.sin(np.sin(x)), T(3)),
)
operator("outboard.Distinct", Sample(node("outboard.Distinct"), np.copy, T(3)))
operator(
    "outboard.Check",
    Sample(lambda x: (ob.check(x < 9), -x)[1], np.negative, T(3)),
    Refusal(ob.CheckError, "too small: {}$", lambda x: ob.check(x > 9, "too small: {}"), T(3)),
)
