from functools import partial

import numpy as np
from scipy.special import log_softmax, softmax

import outboard as ob
from support.table import FLOATS, I32, Given, Refusal, Sample, T, node, operator


def activation(name, reference, *more, **attributes):
    sample = Sample(node(name, **attributes), reference, T(3, 4, low=-4, high=4), dtypes=FLOATS)
    operator(f"onnx.{name}", sample, *more)


def selu(x):
    return 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x))


def hardmax(x, axis):
    return (x == x.max(axis, keepdims=True)).astype(x.dtype)


activation("Softsign", lambda x: x / (1 + abs(x)))
activation("Mish", lambda x: x * np.tanh(np.logaddexp(0, x)))
activation("HardSwish", lambda x: x * (x + 3).clip(0, 6) / 6)
activation("HardSigmoid", lambda x: (0.2 * x + 0.25).clip(0, 1), beta=0.25)
activation("ThresholdedRelu", lambda x: x * (x > 1))
activation("Shrink", lambda x: (x - 0.5 * np.sign(x)) * (abs(x) > 1.5), bias=0.5, lambd=1.5)
activation("Selu", selu)
activation(
    "Celu",
    lambda x: np.maximum(x, 0) + np.minimum(0, 2 * np.expm1(x / 2)),
    Refusal(ob.InvalidArgumentError, "cannot be 0", node("Celu", alpha=0.0), T(2)),
    alpha=2.0,
)
operator(
    "onnx.PRelu",
    Sample(node("PRelu"), lambda x, slope: np.where(x > 0, x, slope * x), T(2, 3, 4), T(3, 1)),
    Refusal(ob.ShapeError, "cannot broadcast", node("PRelu"), T(3), T(2, 3)),
)
operator(
    "onnx.Hardmax",
    Sample(node("Hardmax", axis=0), partial(hardmax, axis=0), T(3, 4)),
    Sample(node("Hardmax"), lambda x: np.int32([0, 1, 0]), Given([1, 7, 7]), dtypes=[I32]),
    Sample(node("Hardmax"), np.copy, T(2, 0), gradient=False),
)

for name, reference in [("Softmax", softmax), ("LogSoftmax", log_softmax), ("Hardmax", hardmax)]:
    operator(
        f"onnx.{name}@12", Sample(node(f"{name}@12"), partial(reference, axis=(1, 2)), T(2, 3, 2))
    )
