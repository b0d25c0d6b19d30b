import numpy as np

import outboard as ob
from support import ort
from support.ort import scales, signed, unsigned
from support.table import F32, Refusal, Sample, T, node, operator

QUANTIZE = node("QuantizeLinear")
operator(
    "onnx.QuantizeLinear",
    ort.agreement("QuantizeLinear", T(2, 3, 4), scales(3), signed(3)),
    ort.agreement("QuantizeLinear", T(2, 5), scales(2, 3), unsigned(2, 3), block_size=2),
    Sample(
        QUANTIZE,
        lambda *_: np.uint8([0, 1, 3, 3, 255]),
        *(np.float32([-9, 1, 3, 5, 1e30]), np.float32(2), np.uint8(1)),
    ),
    Refusal(ob.ShapeError, "each channel", QUANTIZE, T(2, 3), scales(2)),
    Refusal(ob.ShapeError, "block of 2", node("QuantizeLinear", block_size=2), T(2, 5), T(2, 2)),
    Refusal(ob.DtypeError, "8 to 32 bits", QUANTIZE, T(2), scales(), T()),
    Refusal(
        ob.DtypeError, "output_dtype", node("QuantizeLinear", output_dtype=2), T(), T(), signed()
    ),
)
operator(
    "onnx.DequantizeLinear",
    Sample(
        node("DequantizeLinear", axis=0),
        lambda x, scale, zero: (x.astype(int) - zero[:, None]) * scale[:, None],
        *(unsigned(2, 3), T(2), unsigned(2)),
    ),
    ort.agreement("DequantizeLinear", signed(5, 2), scales(2, 2), axis=0, block_size=3),
    Refusal(ob.DtypeError, "8 to 32 bits", node("DequantizeLinear"), T(2), scales()),
)

PRODUCT = node("MatMulInteger")
operator(
    "onnx.MatMulInteger",
    Sample(
        PRODUCT,
        lambda a, b, za, zb: (a.astype(np.int32) - za[:, None]) @ (b.astype(np.int32) - zb),
        *(unsigned(2, 3, 9000), signed(2, 9000, 2), unsigned(3), signed(2, 1, 2)),
    ),
    *(
        Sample(
            PRODUCT,
            lambda a, b, za, zb: (a.astype(np.int32) - za) @ (b.astype(np.int32) - zb),
            *(unsigned(rows, 9000), weights(9000, 4), unsigned(), weights(4)),
        )
        for rows, weights in [(1, signed), (5, signed), (2, unsigned)]
    ),
    Refusal(ob.DtypeError, "8-bit integers", PRODUCT, T(2, 2), T(2, 2)),
    Refusal(ob.ShapeError, "for each row", PRODUCT, signed(2, 2), signed(2, 2), signed(1, 2)),
)
operator(
    "onnx.QLinearMatMul",
    ort.agreement(
        "QLinearMatMul",
        *(unsigned(2, 3, 4), scales(), unsigned()),
        *(unsigned(4, 5), scales(5), unsigned(5)),
        *(np.float32(0.05), np.uint8(127)),
    ),
)


def centred_conv(x, w, x_zero_point, w_zero_point):
    centred = x.astype(F32) - x_zero_point, w.astype(F32) - w_zero_point[:, None, None]
    return ort.reference("Conv", pads=[1, 2], group=2)(*centred)[0].astype(np.int32)


operator(
    "onnx.ConvInteger",
    Sample(
        node("ConvInteger", pads=[1, 2], group=2),
        centred_conv,
        *(unsigned(2, 4, 5), signed(6, 2, 3), unsigned(), signed(6)),
    ),
)
operator(
    "onnx.QLinearConv",
    ort.agreement(
        "QLinearConv",
        *(unsigned(1, 2, 5, 5), scales(), unsigned()),
        *(unsigned(3, 2, 2, 2), scales(3), np.uint8(120)),
        *(np.float32(0.1), np.uint8(127), np.int32([900, 0, -900])),
        strides=[2, 1],
        auto_pad="SAME_LOWER",
    ),
)

operator(
    "onnx.DynamicQuantizeLinear",
    ort.agreement("DynamicQuantizeLinear", T(3, 4), outputs=3),
    ort.agreement("DynamicQuantizeLinear", np.zeros(3, np.float32), outputs=3),
)
