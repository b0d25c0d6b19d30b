import numpy as np
import scipy.special

import outboard as ob
from support.table import BOOL, F16, F32, F64, I32, I64, Given, Refusal, Sample, T, node, operator

for name, reference, low, high in [
    ("Abs", np.abs, -2, 2),
    ("Negative", np.negative, -2, 2),
    ("Sign", np.sign, -2, 2),
    ("Floor", np.floor, -2, 2),
    ("Ceil", np.ceil, -2, 2),
    ("Reciprocal", np.reciprocal, 0.5, 4),
    ("Sqr", np.square, -2, 2),
    ("Cube", lambda x: x**3, -2, 2),
    ("Sqrt", np.sqrt, 0.5, 4),
    ("Rsqrt", lambda x: x**-0.5, 0.5, 4),
    ("Cbrt", np.cbrt, -4, -0.5),
    ("Exp", np.exp, -2, 2),
    ("Log", np.log, 0.5, 4),
    ("Log1p", np.log1p, -0.5, 4),
    ("Erf", scipy.special.erf, -2, 2),
    ("Sin", np.sin, -2, 2),
    ("Cos", np.cos, -2, 2),
    ("Tan", np.tan, -1, 1),
    ("Sinh", np.sinh, -2, 2),
    ("Cosh", np.cosh, -2, 2),
    ("Tanh", np.tanh, -2, 2),
    ("Asin", np.arcsin, -0.9, 0.9),
    ("Acos", np.arccos, -0.9, 0.9),
    ("Atan", np.arctan, -2, 2),
]:
    operator(
        f"caffe2.{name}", Sample(node(f"caffe2.{name}"), reference, T(2, 3, low=low, high=high))
    )

for name in [
    "Copy",
    "Alias",
    "CopyCPUToGPU",
    "CopyGPUToCPU",
    "CopyFromCPUInput",
    "EnsureCPUOutput",
]:
    operator(f"caffe2.{name}", Sample(node(f"caffe2.{name}"), np.copy, T(3), dtypes=[F32]))

WITH_NAN = Given([1, np.nan, -np.inf])
STOP = node("caffe2.StopGradient")
operator(
    "caffe2.StopGradient",
    Sample(lambda x: ob.grad((x * STOP(x)).sum(), [x]), np.copy, T(3), gradient=False),
)
operator(
    "caffe2.IsNaN",
    Sample(node("caffe2.IsNaN"), lambda x: np.uint8([0, 1, 0]), WITH_NAN, gradient=False),
)
operator(
    "caffe2.ReplaceNaN",
    Sample(
        node("caffe2.ReplaceNaN", value=2.5),
        lambda x: np.array([1, 2.5, -np.inf]),
        WITH_NAN,
        gradient=False,
    ),
)
operator("caffe2.Not", Sample(node("caffe2.Not"), np.logical_not, T(5), dtypes=[BOOL]))
operator(
    "caffe2.Cast",
    Sample(node("caffe2.Cast", to=2), lambda x: x.astype(I32), T(9), gradient=False),
    Sample(node("caffe2.Cast", to="int64", from_type=5), np.int64, T(9), dtypes=[BOOL]),
    Refusal(ob.DtypeError, "STRING is not supported", node("caffe2.Cast", to=4), T(2)),
)
operator(
    "caffe2.Scale",
    Sample(node("caffe2.Scale", scale=-0.3), lambda x: -0.3 * x, T(5), dtypes=[F16, F32, F64]),
)
operator(
    "caffe2.Clip",
    Sample(node("caffe2.Clip", min=-0.5, max=1), lambda x: x.clip(-0.5, 1), T(9)),
    Sample(node("caffe2.Clip", max=0.5), lambda x: x.clip(max=0.5), T(9)),
)
operator(
    "caffe2.Logit",
    Sample(
        node("caffe2.Logit", eps=0.125),
        lambda x: scipy.special.logit(x.clip(0.125, 0.875)),
        Given([-1, 0, 0.3, 0.6, 1]),
    ),
    Refusal(ob.InvalidArgumentError, "eps must be", node("caffe2.Logit", eps=0.5), T(2)),
)

DIVIDENDS = T(12, low=-20, high=20)
operator(
    "caffe2.Mod",
    Sample(node("caffe2.Mod", divisor=3), lambda x: np.fmod(x, 3), DIVIDENDS, dtypes=[I32]),
    Sample(
        node("caffe2.Mod", divisor=-4, sign_follow_divisor=1),
        lambda x: x % -4,
        DIVIDENDS,
        dtypes=[I64],
    ),
    Refusal(ob.InvalidArgumentError, "be 0", node("caffe2.Mod", divisor=0), T(2, dtype=I32)),
    Refusal(ob.DtypeError, "needs integers", node("caffe2.Mod", divisor=2), T(2)),
)
