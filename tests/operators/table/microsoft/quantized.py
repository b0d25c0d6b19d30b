import numpy as np

import outboard as ob
from support.ort import agreement, scales, signed, unsigned
from support.table import BOOL, F32, I32, Refusal, T, node, operator

# Signed weights are left out of products, since ONNX Runtime saturates their sums on some CPUs.
RESULT = np.float32(0.031), np.uint8(120)


def quantized(*shape):
    return unsigned(*shape), scales(), unsigned()


def entry(name, *samples):
    """Each sample is its inputs, and then its attributes."""
    name = f"microsoft.{name}"
    operator(name, *(agreement(name, *inputs, **attributes) for *inputs, attributes in samples))


entry("QuantizeLinear", (T(2, 3), scales(2), signed(2), {"axis": 0}), (T(3), *RESULT, {}))
entry("DequantizeLinear", (signed(2, 3), scales(3), signed(3), {"axis": 1}), (*quantized(3), {}))

A, B, BIAS = unsigned(2, 3, 4), unsigned(4, 5), T(5, dtype=F32)
entry(
    "MatMulIntegerToFloat",
    (A, B, scales(), scales(5), unsigned(), unsigned(5), BIAS, {}),
    (A, B, scales(2, 3, 1), scales(), {}),
)
entry(
    "DynamicQuantizeMatMul",
    (T(2, 3, 4), B, scales(5), unsigned(5), BIAS, {}),
    (T(4), B, scales(), {}),
)
C = T(5, low=-9000, high=9000, dtype=I32)
entry(
    "QGemm",
    (*quantized(3, 4), B, scales(5), unsigned(5), C, *RESULT, {"alpha": 0.5}),
    (*quantized(4, 3), *quantized(5, 4), C, {"transA": 1, "transB": 1}),
)
entry(
    "QLinearConv",
    (*quantized(1, 4, 5, 2), *quantized(3, 2, 2, 2), *RESULT, {"channels_last": 1}),
)

entry(
    "QLinearAdd",
    (*quantized(2, 3), *quantized(3), *RESULT, {}),
    (signed(5), scales(), signed(), signed(5), scales(), signed(), scales(), signed(), {}),
)
entry("QLinearMul", (*quantized(2, 1), *quantized(3), *RESULT, {}))
entry("QLinearSigmoid", (*quantized(9), np.float32(1 / 256), np.uint8(0), {}))
entry("QLinearLeakyRelu", (signed(9), scales(), None, scales(), None, {"alpha": 0.3}))
entry(
    "QLinearSoftmax",
    (*quantized(2, 3, 4), np.float32(1 / 256), np.uint8(0), {"opset": 13, "axis": 1}),
    (signed(2, 2, 2), scales(), signed(), scales(), np.int8(-128), {"opset": 11, "axis": 1}),
)
WINDOW = {"kernel_shape": [2, 3], "strides": [2, 1], "pads": [1, 0, 0, 1]}
entry(
    "QLinearAveragePool",
    (*quantized(1, 2, 4, 5), *RESULT, WINDOW),
    (*quantized(1, 4, 5, 2), *RESULT, WINDOW | {"channels_last": 1, "count_include_pad": 1}),
)
entry(
    "QLinearGlobalAveragePool",
    (*quantized(2, 3, 4, 5), *RESULT, {}),
    (*quantized(2, 3, 4, 5), *RESULT, {"channels_last": 1}),
)
entry("QLinearWhere", (T(2, 3, dtype=BOOL), *quantized(3), *quantized(2, 3), *RESULT, {}))
CONCAT = "microsoft.QLinearConcat"
operator(
    CONCAT,
    agreement(CONCAT, *RESULT, *quantized(2, 3), *quantized(2, 1), axis=1),
    Refusal(ob.InvalidArgumentError, "followed by", node(CONCAT, axis=0), *RESULT, unsigned(2)),
    Refusal(ob.DtypeError, "integers", node(CONCAT, axis=0), *RESULT, T(2), *RESULT),
)
