import numpy as np
from scipy.special import erf, softmax

import outboard as ob
from support.ort import agreement
from support.table import Refusal, Sample, T, node, operator

X, BIAS = T(2, 3, 4), T(4)

operator("microsoft.Gelu", agreement("microsoft.Gelu", X, gradient=True))
operator(
    "microsoft.BiasGelu",
    agreement("microsoft.BiasGelu", X, BIAS, gradient=True),
    Refusal(ob.ShapeError, "for each channel", node("microsoft.BiasGelu"), X, T(3)),
)
operator(
    "microsoft.FastGelu",
    agreement("microsoft.FastGelu", X),
    agreement("microsoft.FastGelu", X, BIAS, gradient=True),
)
operator(
    "microsoft.QuickGelu",
    agreement("microsoft.QuickGelu", X, gradient=True),
    agreement("microsoft.QuickGelu", X, alpha=1.0),
)


# ONNX Runtime has the rest only on a GPU.
def gated(x, bias):
    left, right = np.split(x + bias, 2, -1)
    return left * right * (1 + erf(right / np.sqrt(2))) / 2


operator(
    "microsoft.BiasSplitGelu",
    Sample(node("microsoft.BiasSplitGelu"), gated, X, BIAS),
    Refusal(ob.ShapeError, "2 equal parts", node("microsoft.BiasSplitGelu"), T(2, 3), T(3)),
)
operator(
    "microsoft.BiasAdd",
    Sample(node("microsoft.BiasAdd"), lambda x, bias, skip: x + bias + skip, X, BIAS, X),
)
inner, outer = (node("microsoft.BiasSoftmax", axis=2, is_inner_broadcast=k) for k in (1, 0))
operator(
    "microsoft.BiasSoftmax",
    Sample(inner, lambda x, bias: softmax(x + bias, (2, 3)), T(2, 3, 2, 2), T(2, 1, 2, 2)),
    Sample(outer, lambda x, bias: softmax(x + bias, (2, 3)), T(2, 3, 2, 2), T(1, 3, 2, 2)),
    Refusal(ob.ShapeError, "cannot spread the bias", inner, X, T(4, 4)),
)
