import numpy as np
from scipy.special import expit

import outboard as ob
from support.ort import agreement, reference
from support.table import F16, F32, Refusal, Sample, T, node, operator

X, VECTOR = T(2, 3, 4), T(4)

operator(
    "onnx.SimplifiedLayerNormalization",
    agreement("SimplifiedLayerNormalization", X, VECTOR, gradient=True),
    agreement("SimplifiedLayerNormalization", X, T(3, 4), outputs=2, axis=1, epsilon=0.5),
)

SKIP, SIMPLIFIED = "microsoft.SkipLayerNormalization", "microsoft.SkipSimplifiedLayerNormalization"
operator(
    SKIP,
    agreement(SKIP, X, X, VECTOR, VECTOR, VECTOR, outputs=4, epsilon=0.1),
    agreement(SKIP, X, T(3, 4), VECTOR, gradient=True),
    Sample(
        node(SKIP),
        lambda *inputs: reference(SKIP)(*inputs)[0].astype(F16),
        *(X, X, VECTOR),
        dtypes=(F16,),
    ),
    Refusal(ob.ShapeError, "cannot broadcast", node(SKIP), T(3, 4), X, VECTOR),
)
operator(
    SIMPLIFIED,
    agreement(SIMPLIFIED, X, X, VECTOR, VECTOR, outputs=4, epsilon=0.1),
    agreement(SIMPLIFIED, T(3, 4), T(3, 4), VECTOR, gradient=True),
)


# ONNX Runtime has the rest only on a GPU.
def in_two_groups(x, gamma, beta):
    """With the channels last."""
    groups = x.reshape(len(x), -1, 2, x.shape[-1] // 2)
    mean, variance = (f(groups, (1, 3), keepdims=True) for f in (np.mean, np.var))
    return ((groups - mean) / np.sqrt(variance + 1e-5)).reshape(x.shape) * gamma + beta


def with_skip_and_silu(x, gamma, beta, skip, bias):
    total = x + skip[:, None, None] + bias
    y = in_two_groups(total, gamma, beta)
    return y * expit(y), total


def with_skip_and_channels_first(x, gamma, beta, skip):
    return np.moveaxis(in_two_groups(np.moveaxis(x + skip, 1, -1), gamma, beta), -1, 1)


IMAGES = T(2, 4, 3, 4)
operator(
    "microsoft.GroupNorm",
    Sample(
        node("microsoft.GroupNorm", activation=0, groups=2), in_two_groups, IMAGES, VECTOR, VECTOR
    ),
)
operator(
    "microsoft.SkipGroupNorm",
    Sample(
        node("microsoft.SkipGroupNorm", 2, activation=1, groups=2),
        with_skip_and_silu,
        *(IMAGES, VECTOR, VECTOR, T(2, 4), VECTOR),
    ),
    Sample(
        node("microsoft.SkipGroupNorm", activation=0, groups=2, channels_last=0),
        with_skip_and_channels_first,
        *(IMAGES, VECTOR, VECTOR, IMAGES),
        dtypes=(F32,),
    ),
)
