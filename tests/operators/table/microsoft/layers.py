import numpy as np

import outboard as ob
from support.ort import agreement, reference, signed
from support.table import F32, Refusal, Sample, T, node, operator

PRODUCT = "microsoft.FusedMatMul"
operator(
    PRODUCT,
    agreement(PRODUCT, T(2, 3, 4), T(5, 4), transB=1, alpha=0.5, gradient=True),
    agreement(PRODUCT, T(4), T(2, 4, 3), transA=1),
    agreement(PRODUCT, T(4, 2, 3, 5), T(4, 2, 3, 6), transA=1, transBatchA=1, transBatchB=1),
    Refusal(ob.ShapeError, "equal ranks", node(PRODUCT, transBatchA=1), T(2, 2, 2), T(2, 2)),
)
operator(
    "microsoft.TransposeMatMul", agreement("microsoft.TransposeMatMul", T(4, 3), T(4, 2), transA=1)
)

GEMM, MATRICES = "microsoft.FusedGemm", (T(3, 4), T(4, 5), T(5))
operator(
    GEMM,
    *(
        agreement(GEMM, *MATRICES, activation=name, alpha=0.5, beta=2.0)
        for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")
    ),
    *(
        agreement(GEMM, *MATRICES, activation=name, activation_alpha=0.3)
        for name in ("Elu", "LeakyRelu", "ThresholdedRelu")
    ),
    agreement(GEMM, *MATRICES, activation="HardSigmoid", activation_alpha=0.1, activation_beta=0.4),
    agreement(
        GEMM,
        *(T(4, 3), T(5, 4)),
        transA=1,
        transB=1,
        activation="Selu",
        activation_alpha=1.5,
        activation_gamma=0.5,
        gradient=True,
    ),
    Refusal(
        ob.InvalidArgumentError, "no activation 'Cos'", node(GEMM, activation="Cos"), *MATRICES
    ),
    Refusal(ob.InvalidArgumentError, "Elu needs 1", node(GEMM, activation="Elu"), *MATRICES),
)
operator(
    "microsoft.GemmFastGelu",
    Sample(
        node("microsoft.GemmFastGelu"),
        lambda x, weight, bias: reference("microsoft.FastGelu")(x @ weight, bias),
        *MATRICES,
        dtypes=(F32,),
    ),
)

CONV, LAYER = "microsoft.FusedConv", (T(2, 4, 5, 5), T(6, 2, 3, 3), T(6))
operator(
    CONV,
    agreement(CONV, *LAYER, T(2, 6, 3, 3), group=2, activation="Tanh", gradient=True),
    agreement(CONV, *LAYER, group=2, strides=[2, 1], pads=[1, 0, 1, 2], activation="Relu"),
    agreement(CONV, *LAYER, group=2, activation="Clip", activation_params=[-1.0, 6.0]),
    agreement(CONV, *LAYER, group=2, activation="HardSigmoid", activation_params=[0.1, 0.4]),
    Refusal(ob.ShapeError, "equal shapes", node(CONV, group=2), *LAYER, T(6, 1, 1)),
)


def conv_with_channels_last(x, weight, bias):
    (y,) = reference("Conv", strides=[2, 1])(np.moveaxis(x, 3, 1), np.moveaxis(weight, 3, 1), bias)
    return np.moveaxis(y, 1, 3)


operator(
    "microsoft.NhwcConv",
    Sample(
        node("microsoft.NhwcConv", strides=[2, 1]),
        conv_with_channels_last,
        *(T(2, 5, 4, 3), T(6, 2, 2, 3), T(6)),
        dtypes=(F32,),
    ),
)
operator(
    "microsoft.NhwcMaxPool",
    agreement(
        "microsoft.NhwcMaxPool",
        signed(2, 5, 4, 3),
        kernel_shape=[2, 3],
        strides=[2, 2],
        ceil_mode=1,
    ),
)
