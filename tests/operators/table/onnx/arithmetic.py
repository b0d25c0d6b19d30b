import numpy as np

import outboard as ob
from support.table import F32, FLOATS, I32, SIGNED, Given, Refusal, Sample, T, node, operator

operator(
    "onnx.Div",
    Sample(node("Div"), np.divide, T(2, 3), T(3, low=0.5), dtypes=FLOATS),
    Sample(
        node("Div"),
        lambda a, b: np.trunc(a / b).astype(a.dtype),
        Given([7, -7, 7, -7, -6, -128]),
        Given([2, 2, -2, -2, 3, 3]),
        dtypes=SIGNED,
    ),
)
operator(
    "onnx.Pow",
    Sample(node("Pow"), np.power, T(2, 3, low=0.5), T(3), dtypes=FLOATS),
    Sample(node("Pow"), np.power, T(3), np.int64([2, 3, 0]), dtypes=FLOATS),
    Sample(
        node("Pow"),
        lambda base, exponent: np.int32([2, 3**19]),
        *(np.int32([5, 3]), np.float32([0.5, 19])),
        dtypes=[I32],
    ),
    Refusal(ob.InvalidArgumentError, "negative power", node("Pow"), np.int32(2), np.int32(-1)),
)
operator(
    "onnx.Sum",
    Sample(node("Sum"), lambda a, b, c: a + b + c, T(2, 1), T(3), T(), dtypes=[*FLOATS, I32]),
)
operator(
    "onnx.Mean",
    Sample(node("Mean"), lambda a, b: (a + b) / 2, T(2, 1), T(3)),
    Sample(node("Mean"), lambda a, b: a, *[np.float16([60_000])] * 2, dtypes=[F32]),
)
operator("onnx.Expm1", Sample(node("Expm1"), np.expm1, T(5)))
operator("onnx.Log1p", Sample(node("Log1p"), np.log1p, T(5, low=-0.5)))
operator(
    "onnx.Clip@10",
    Sample(node("Clip@10", min=-0.5, max=1.0), lambda x: x.clip(-0.5, 1), T(9)),
    Sample(node("Clip@10", min=0.0), lambda x: x.clip(0), T(9)),
)
operator(
    "onnx.BitCast",
    Sample(node("BitCast", to=I32), lambda x: x.view(I32), np.uint32([2**32 - 1, 7]), dtypes=[I32]),
    Refusal(ob.DtypeError, "not as wide", node("BitCast", to=I32), np.int8(1)),
    Refusal(ob.DtypeError, "only integers and bools", node("BitCast", to=I32), T(2)),
)
