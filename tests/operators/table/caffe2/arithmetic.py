from functools import partial

import numpy as np

import outboard as ob
from support.table import BOOL, F32, F64, I32, I64, Given, Refusal, Sample, T, node, operator


def binary(name, reference, dtypes=(F32, F64), low=-2, more=()):
    operator(
        f"caffe2.{name}",
        Sample(
            node(f"caffe2.{name}", broadcast=1, axis=1),
            lambda a, b: reference(a, b[:, None]),
            T(2, 3, 3, low=low),
            T(3, low=low),
            dtypes=dtypes,
        ),
        *more,
    )


add = partial(node, "caffe2.Add")
binary(
    "Add",
    np.add,
    more=[
        Sample(add(), np.add, T(3, 1), T(2, 1, 4)),
        Sample(add(broadcast=1), np.add, T(2, 3, 3), T(3)),
        Sample(add(broadcast=1), lambda a, b: a + b.item(), T(3), T(1, 1)),
        Sample(add(broadcast=1, axis_str="C", order="NHWC"), np.add, T(1, 2, 2, 2), T(2)),
        Refusal(ob.ShapeError, "the last axes of", add(broadcast=1), T(3, 1), T(3)),
        Refusal(ob.ShapeError, "the axes from 2 on", add(broadcast=1, axis=2), T(3, 3), T(3)),
        Refusal(ob.GraphError, "need broadcast=1", add(axis=0), T(3, 3), T(3)),
        Refusal(ob.GraphError, "not both", add(broadcast=1, axis=0, axis_str="C"), T(3), T(3)),
        Refusal(ob.GraphError, "a letter of NCHW", add(broadcast=1, axis_str="CH"), T(3), T(3)),
    ],
)
binary("Sub", np.subtract)
binary("Mul", np.multiply)
binary(
    "Div",
    np.divide,
    low=0.5,
    more=[
        Sample(
            node("caffe2.Div"),
            lambda a, b: np.trunc(a / b).astype(a.dtype),
            Given([7, -7, 7, -7, -6]),
            Given([2, 2, -2, -2, 3]),
            dtypes=[I32, I64],
        )
    ],
)
binary(
    "Pow",
    np.power,
    low=0.5,
    more=[
        Sample(node("caffe2.Pow", exponent=3.0), lambda x: x**3, T(5)),
        Refusal(ob.GraphError, "either a second input or", node("caffe2.Pow"), T(2)),
    ],
)
binary("EQ", np.equal, [I32])
binary("NE", np.not_equal, [I32])
binary("LT", np.less, [I32])
binary("LE", np.less_equal, [I32])
binary("GT", np.greater, [I32])
binary("GE", np.greater_equal, [I32])
binary("And", np.logical_and, [BOOL])
binary("Or", np.logical_or, [BOOL])
binary("Xor", np.logical_xor, [BOOL])
binary("BitwiseAnd", np.bitwise_and, [BOOL, I64])
binary("BitwiseOr", np.bitwise_or, [BOOL, I64])
binary("BitwiseXor", np.bitwise_xor, [BOOL, I64])

for name, reduce in [("Sum", np.sum), ("Mean", np.mean), ("Max", np.max), ("Min", np.min)]:
    combine = node(f"caffe2.{name}")
    operator(
        f"caffe2.{name}",
        Sample(combine, lambda *xs, reduce=reduce: reduce(xs, axis=0), *[T(2, 3)] * 3),
        Refusal(ob.ShapeError, "equal shapes", combine, T(2, 3), T(3)),
    )

WEIGHTED = node("caffe2.WeightedSum")
operator(
    "caffe2.WeightedSum",
    Sample(WEIGHTED, lambda x, v, y, w: x * v + y * w, T(2, 3), T(1), T(2, 3), T(1)),
    Refusal(ob.GraphError, "a weight for each", WEIGHTED, T(2), T(1), T(2)),
    Refusal(ob.ShapeError, "one element", WEIGHTED, T(2), T(2)),
)
LINEAR = node("caffe2.ElementwiseLinear")
operator(
    "caffe2.ElementwiseLinear",
    Sample(LINEAR, lambda x, w, b: x * w.reshape(3, 2) + b.reshape(3, 2), T(2, 3, 2), T(6), T(6)),
    Refusal(ob.ShapeError, "the weights must have", LINEAR, T(2, 3), T(2), T(3)),
)
operator(
    "caffe2.RowMul",
    Sample(node("caffe2.RowMul"), lambda x, w: (x.T * w).T, T(3, 2, 3), T(3)),
    Refusal(ob.ShapeError, "for each row", node("caffe2.RowMul"), T(2, 3), T(3)),
)


def choose_rows(condition, a, b):
    return np.where(condition[:, None], a, b)


ROWS = np.array([True, False, True]), T(3, 3), T(3, 3)
operator("caffe2.Conditional", Sample(node("caffe2.Conditional"), choose_rows, *ROWS))
operator(
    "caffe2.Where",
    Sample(node("caffe2.Where"), np.where, T(2, 3, dtype=BOOL), T(2, 3), T(2, 3)),
    Sample(node("caffe2.Where", broadcast_on_rows=1), choose_rows, *ROWS),
    Refusal(ob.ShapeError, "equal shapes", node("caffe2.Where"), *ROWS),
    Refusal(ob.DtypeError, "condition of bools", node("caffe2.Where"), T(2), T(2), T(2)),
)
