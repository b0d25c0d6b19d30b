import numpy as np
from scipy.special import expit, ndtr, softmax

import outboard as ob
from support.table import Refusal, Sample, T, node, operator


def activation(name, reference, *more, **arguments):
    name = f"caffe2.{name}"
    operator(name, Sample(node(name, **arguments), reference, T(3, 4)), *more)


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(x))


activation("Relu", lambda x: np.maximum(x, 0))
activation("Sigmoid", expit)
activation("Softplus", lambda x: np.logaddexp(0, x))
activation("Softsign", lambda x: x / (1 + abs(x)))
activation("Swish", lambda x: x * expit(x))
activation("Mish", lambda x: x * np.tanh(np.logaddexp(0, x)))
activation("ThresholdedRelu", lambda x: x * (x > 0.5), alpha=0.5)
activation("LeakyRelu", lambda x: np.maximum(x, 0.01 * x))
activation("Elu", lambda x: elu(x, 0.3), alpha=0.3)
activation("Selu", lambda x: 1.5 * elu(x, 2), alpha=2.0, scale=1.5)
activation("HardSigmoid", lambda x: (0.75 * x + 0.5).clip(0, 1), alpha=0.75)
activation(
    "ReluN",
    lambda x: x.clip(0, 0.5),
    Refusal(ob.InvalidArgumentError, "must be positive", node("caffe2.ReluN", n=0.0), T(2)),
    n=0.5,
)
activation(
    "Gelu",
    lambda x: x * ndtr(x),
    Sample(
        node("caffe2.Gelu", fast_gelu=1),
        lambda x: x * expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
        T(9),
    ),
)
activation(
    "Softmax",
    softmax,
    Sample(node("caffe2.Softmax"), lambda x: softmax(x, (1, 2)), T(2, 3, 2)),
    axis=0,
)


def prelu(x, slope):
    return np.where(x > 0, x, slope * x)


PRELU = node("caffe2.PRelu")
operator(
    "caffe2.PRelu",
    Sample(PRELU, lambda x, slope: prelu(x, slope[:, None]), T(2, 3, 3), T(3)),
    Sample(node("caffe2.PRelu", order="NHWC"), prelu, T(2, 3, 3), T(3)),
    Sample(PRELU, prelu, T(5), T(1)),
    Refusal(ob.ShapeError, "one slope for each channel", PRELU, T(2, 3, 4), T(4)),
)
