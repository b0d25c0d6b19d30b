from functools import partial

import numpy as np
import scipy.special

import outboard as ob
from support.table import (
    ALL,
    BF16,
    BOOL,
    F32,
    FLOATS,
    I32,
    I64,
    INTEGERS,
    NUMBERS,
    SIGNED,
    Given,
    Refusal,
    Sample,
    T,
    node,
    operator,
)

SPECIAL = Given([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -1.5, 2.5])


def unary(name, function, reference, low=-2, high=2, dtypes=(*FLOATS, I32), more=()):
    operator(
        name,
        Sample(function, reference, T(3, 4, low=low, high=high), dtypes=dtypes),
        Sample(function, reference, SPECIAL, dtypes=[F32], gradient=False),
        Sample(function, reference, T(low=low, high=high), dtypes=[F32], gradient=False),
        Sample(function, reference, T(0, 3), dtypes=[F32], gradient=False),
        *more,
    )


def binary(name, function, reference, low=-9, high=9, dtypes=ALL, more=()):
    some = dtypes[-2:]
    drawn = partial(T, low=low, high=high)
    operator(
        name,
        Sample(function, reference, drawn(2, 1, 4), drawn(3, 1), dtypes=dtypes),
        Sample(function, reference, drawn(), drawn(), dtypes=some, gradient=False),
        Sample(function, reference, drawn(0, 3), drawn(3), dtypes=some),
        Refusal(ob.ShapeError, "cannot broadcast", function, T(2, dtype=I32), T(3, dtype=I32)),
        *more,
    )


def on_special_pairs(function, reference):
    return Sample(
        lambda x: function(x[:, None], x),
        lambda x: reference(x[:, None], x),
        SPECIAL,
        gradient=False,
    )


unary("onnx.Abs", ob.abs, np.abs, dtypes=ALL)
unary(
    "onnx.Neg",
    ob.negative,
    np.negative,
    dtypes=NUMBERS,
    more=[Refusal(ob.DtypeError, r"not defined for bool\[2\]", ob.negative, T(2, dtype=BOOL))],
)
unary("onnx.Sign", ob.sign, np.sign, dtypes=NUMBERS)
unary("onnx.Floor", ob.floor, np.floor)
unary("onnx.Ceil", ob.ceil, np.ceil)
unary("onnx.Round", ob.round, np.round)
unary("onnx.Reciprocal", ob.reciprocal, lambda x: 1 / x, 0.5, 4)
unary("onnx.Sqrt", ob.sqrt, np.sqrt, 0.5, 9, dtypes=NUMBERS)
unary("outboard.Cbrt", ob.cbrt, np.cbrt, 0.5, 9)
unary("onnx.Exp", ob.exp, np.exp)
unary("onnx.Log", ob.log, np.log, 0.5, 9)
unary("onnx.Erf", ob.erf, scipy.special.erf)
unary("onnx.Sin", ob.sin, np.sin)
unary("onnx.Cos", ob.cos, np.cos)
unary("onnx.Tan", ob.tan, np.tan, -1.2, 1.2)
unary("onnx.Sinh", ob.sinh, np.sinh)
unary("onnx.Cosh", ob.cosh, np.cosh)
unary("onnx.Tanh", ob.tanh, np.tanh)
unary("onnx.Asin", ob.arcsin, np.arcsin, -0.9, 0.9)
unary("onnx.Acos", ob.arccos, np.arccos, -0.9, 0.9)
unary("onnx.Atan", ob.arctan, np.arctan)
unary("onnx.Asinh", ob.arcsinh, np.arcsinh)
unary("onnx.Acosh", ob.arccosh, np.arccosh, 1.2, 5)
unary("onnx.Atanh", ob.arctanh, np.arctanh, -0.9, 0.9)
unary("onnx.IsNaN", ob.isnan, np.isnan)
unary(
    "onnx.IsInf",
    ob.isinf,
    np.isinf,
    more=[
        Sample(node("IsInf", detect_negative=0), np.isposinf, SPECIAL, gradient=False),
        Sample(ob.isfinite, np.isfinite, SPECIAL, gradient=False),
    ],
)
unary("onnx.Not", ob.logical_not, np.logical_not, dtypes=[BOOL, I32])
unary("onnx.Identity", node("Identity"), lambda x: x, dtypes=ALL)
unary("outboard.Read", node("outboard.Read"), lambda x: x, dtypes=[F32])
unary("outboard.Assign", node("outboard.Assign"), lambda x: x, dtypes=[F32])
unary("onnx.Relu", ob.relu, lambda x: np.maximum(x, 0), dtypes=NUMBERS)
unary("onnx.Sigmoid", ob.sigmoid, scipy.special.expit)
unary(
    "onnx.Softplus",
    ob.softplus,
    lambda x: np.logaddexp(0, x),
    more=[Sample(ob.softplus, lambda x: np.logaddexp(0, x), Given([-200, 0, 200]))],
)
unary("onnx.Swish", ob.silu, lambda x: x * scipy.special.expit(x))
unary(
    "onnx.LeakyRelu", partial(ob.leaky_relu, negative_slope=0.2), lambda x: np.maximum(x, 0.2 * x)
)
unary("onnx.Elu", partial(ob.elu, alpha=0.7), lambda x: np.where(x > 0, x, 0.7 * np.expm1(x)))
unary(
    "onnx.Gelu",
    ob.gelu,
    lambda x: x * scipy.special.ndtr(x),
    more=[
        Sample(
            partial(ob.gelu, approximate=True),
            lambda x: x * scipy.special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
            T(9),
        ),
        Refusal(ob.GraphError, "must be 'none' or 'tanh'", node("Gelu", approximate="x"), T(2)),
    ],
)
operator(
    "onnx.BitwiseNot",
    Sample(ob.invert, np.invert, T(9, low=-99, high=99), dtypes=[BOOL, *INTEGERS]),
    Refusal(ob.DtypeError, "not defined for float32", ob.invert, T(2)),
)

EXTREMES = Given([-128, -127, -1, 0, 1, 2, 127])


def on_extreme_pairs(function, reference):
    return Sample(
        lambda x: function(x[:, None], x),
        lambda x: reference(x[:, None], x),
        EXTREMES,
        dtypes=[np.dtype("i1"), np.dtype("u1"), I64, np.dtype("u8")],
    )


for name, function, reference, dtypes in [
    ("onnx.Add", ob.add, np.add, ALL),
    ("onnx.Sub", ob.subtract, np.subtract, NUMBERS),
    ("onnx.Mul", ob.multiply, np.multiply, ALL),
    ("outboard.TrueDivide", ob.divide, np.divide, ALL),
    ("outboard.FloorDivide", ob.floor_divide, np.floor_divide, ALL),
    ("onnx.Max", ob.maximum, np.maximum, ALL),
    ("onnx.Min", ob.minimum, np.minimum, ALL),
    ("onnx.Equal", ob.equal, np.equal, ALL),
    ("onnx.Less", ob.less, np.less, ALL),
    ("onnx.LessOrEqual", ob.less_equal, np.less_equal, ALL),
    ("onnx.Greater", ob.greater, np.greater, ALL),
    ("onnx.GreaterOrEqual", ob.greater_equal, np.greater_equal, ALL),
]:
    edges = [on_special_pairs(function, reference), on_extreme_pairs(function, reference)]
    binary(name, function, reference, dtypes=dtypes, more=edges)

binary(
    "onnx.Mod",
    ob.remainder,
    np.remainder,
    more=[
        on_special_pairs(ob.remainder, np.remainder),
        on_extreme_pairs(ob.remainder, np.remainder),
        on_extreme_pairs(ob.fmod, np.fmod),
        Sample(ob.fmod, np.fmod, T(9, low=-9, high=9), T(9), dtypes=NUMBERS),
    ],
)
binary(
    "outboard.Power",
    ob.power,
    np.power,
    0.5,
    4,
    more=[
        on_special_pairs(ob.power, np.power),
        Sample(lambda x: x**2, np.square, T(5), dtypes=NUMBERS),
        Sample(lambda x: x**3 + x**1 + x**0, lambda x: x**3 + x + 1, Given([-1.5, 0, 2])),
        Sample(lambda x: 2**x, lambda x: 2**x, T(5, low=0, high=5), dtypes=[I32, F32]),
        Refusal(
            ob.InvalidArgumentError,
            "negative power -2",
            ob.power,
            T(2, dtype=I32),
            np.int32([1, -2]),
        ),
    ],
)
binary("outboard.Atan2", ob.arctan2, np.arctan2, dtypes=FLOATS)
binary("onnx.And", ob.logical_and, np.logical_and, -1, 2, dtypes=[I32, BOOL])
binary("onnx.Or", ob.logical_or, np.logical_or, -1, 2, dtypes=[I32, BOOL])
binary("onnx.Xor", ob.logical_xor, np.logical_xor, -1, 2, dtypes=[I32, BOOL])
binary("onnx.BitwiseAnd", ob.bitwise_and, np.bitwise_and, dtypes=[BOOL, *INTEGERS])
binary("onnx.BitwiseOr", ob.bitwise_or, np.bitwise_or, dtypes=[BOOL, *INTEGERS])
binary("onnx.BitwiseXor", ob.bitwise_xor, np.bitwise_xor, dtypes=[BOOL, *INTEGERS])
binary(
    "onnx.BitShift",
    ob.left_shift,
    np.left_shift,
    0,
    9,
    dtypes=INTEGERS,
    more=[
        on_extreme_pairs(ob.left_shift, np.left_shift),
        on_extreme_pairs(ob.right_shift, np.right_shift),
    ],
)

operator(
    "onnx.Where",
    Sample(ob.where, np.where, T(3, 1, dtype=BOOL), T(3, 4), T(4), dtypes=ALL),
    Sample(
        lambda x: ob.where(x > 0, x, -np.inf),
        lambda x: np.where(x > 0, x, -np.inf),
        T(9),
        dtypes=FLOATS,
        gradient=False,
    ),
    Sample(lambda x: ob.where(x, 1.0, 0), lambda x: np.where(x, 1.0, 0), T(9), dtypes=[BOOL, I32]),
    Refusal(ob.ShapeError, "cannot broadcast", ob.where, T(2, dtype=BOOL), T(3), T(3)),
)
operator(
    "onnx.Clip",
    Sample(ob.clip, np.clip, T(4, 5), T(5, high=0), T(low=0), dtypes=[*SIGNED, *FLOATS]),
    Sample(lambda x: x.clip(max=0.5), lambda x: x.clip(max=0.5), SPECIAL, gradient=False),
    Sample(lambda x: x.clip(1, -1), lambda x: x.clip(1, -1), T(5)),
)


def saturated(x, dtype):
    limits = np.iinfo(dtype)
    return np.array(
        [0 if v != v else int(max(limits.min, min(limits.max, v))) for v in x.tolist()], dtype
    )


OUT_OF_RANGE = Given([np.nan, np.inf, -np.inf, -1.9, 1.9, 300, -300, 2.0**31, 2.0**63, 2.0**64])
operator(
    "onnx.Cast",
    Sample(
        lambda x: [x.astype(dtype) for dtype in ALL[:-1]],
        lambda x: [x.astype(dtype) for dtype in ALL[:-1]],
        T(9, low=0, high=99),
        dtypes=ALL,
        gradient=False,
    ),
    Sample(
        lambda x: [x.astype(dtype) for dtype in INTEGERS],
        lambda x: [saturated(x, dtype) for dtype in INTEGERS],
        OUT_OF_RANGE,
        dtypes=[BF16, *FLOATS[2:]],
        gradient=False,
    ),
    Refusal(ob.DtypeError, "complex64 is not supported", lambda x: x.astype(np.complex64), T(2)),
    Refusal(ob.DtypeError, "8 is not the number of a supported dtype", node("Cast", to=8), T(2)),
)
operator(
    "onnx.CastLike",
    Sample(lambda x: ob.full_like(x, 3), lambda x: np.full_like(x, 3), T(2, 3), dtypes=ALL),
    Sample(ob.zeros_like, np.zeros_like, T()),
    Sample(ob.ones_like, np.ones_like, T(0, 2)),
)
operator(
    "outboard.Number",
    Sample(lambda x: 2 * x + 1, lambda x: 2 * x + 1, T(4), dtypes=ALL),
    Sample(lambda x: 0.1 * x, lambda x: 0.1 * x, T(4), dtypes=ALL),
    Sample(lambda x: x < 1000, lambda x: x < 1000, T(4), dtypes=INTEGERS),
    Sample(lambda x: x > -1, lambda x: x > -1, T(4), dtypes=INTEGERS),
    Refusal(ob.DtypeError, "300 is out of range for uint8", lambda x: x + 300, T(2, dtype="u1")),
    Refusal(ob.GraphError, "must be a scalar", node("outboard.Number", value=np.ones(2))),
)
