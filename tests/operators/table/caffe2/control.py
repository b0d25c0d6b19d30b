"""Gradients through branches and loops are in tests/caffe2/test_control_flow.py."""

import numpy as np

import outboard as ob
from support.graphs import block, constant, op
from support.table import BOOL, I32, Refusal, Sample, T, node, operator

# Their nets assign names and return nothing, so an ONNX branch gives back what they assigned.
READ_BACK = node("If", then_branch=block("", [], "y"), else_branch=block("", [], "y"))


def assigning_y(name, **nets):
    def run(*inputs):
        node(name, 0, **nets)(*inputs)
        return READ_BACK(np.array(True))

    return run


CHOICE = assigning_y(
    "caffe2.If",
    then_net=block("", [constant("y", [1, 2])], ""),
    else_net=block("", [constant("y", True)], ""),
)
operator(
    "caffe2.If",
    Sample(CHOICE, lambda _: np.array([1, 2]), np.array(True)),
    Sample(CHOICE, lambda _: np.array(True), np.array([False])),
    Refusal(ob.ShapeError, "the condition must have one element", CHOICE, T(2, dtype=BOOL)),
    Refusal(ob.DtypeError, "a boolean condition", CHOICE, T(1)),
)

START = assigning_y("caffe2.If", then_net=block("", [constant("y", 3)], ""))
BELOW_100 = [constant("limit", 100), op("going", "Less", "y limit")]
DOUBLE = block("", [op("y", "Add", "y y")], "")


def doubling(conditions):
    def run(start):
        START(start)
        nets = {"cond_net": block("", BELOW_100, conditions), "loop_net": DOUBLE}
        return assigning_y("caffe2.While", **nets)()

    return run


operator(
    "caffe2.While",
    Sample(doubling("going"), lambda _: np.array(192), np.array(True)),
    Refusal(ob.GraphError, "needs one condition", doubling(""), np.array(True)),
)

DIFFERENTIATE = node("caffe2.Differentiate", 2)
operator(
    "caffe2.Differentiate",
    Sample(lambda x: DIFFERENTIATE(ob.sin(x), None, x), lambda x: (np.cos(x), x**0), T(3)),
    Sample(lambda x, s: DIFFERENTIATE(x * x, s, x)[0], lambda x, s: 2 * x * s[0], T(), T(1)),
    Sample(lambda x, n: DIFFERENTIATE(x * n, None, n)[0], lambda _, n: 0 * n, T(3), T(dtype=I32)),
    Refusal(ob.GraphError, "as many seeds", DIFFERENTIATE, T(3)),
    Refusal(ob.ShapeError, "shape of its target", DIFFERENTIATE, T(3), T(2), T(3)),
)
