import numpy as np

import outboard as ob
from support import references
from support.references import onnx_reference
from support.table import F32, FLOATS, I32, I64, Given, Refusal, Sample, T, node, operator

operator(
    "onnx.Gemm",
    Sample(
        node("Gemm", alpha=0.5, beta=2.0, transA=1, transB=1),
        lambda a, b, c: 0.5 * a.T @ b.T + 2 * c,
        T(4, 3),
        T(5, 4),
        T(3, 1),
        dtypes=FLOATS,
    ),
    Sample(node("Gemm", alpha=2.0), lambda a, b: 2 * a @ b, T(3, 4), T(4, 2), dtypes=[I32]),
    Sample(node("Gemm", transA=1), lambda a, b: a.mT @ b, T(2, 4, 3), T(4, 2)),
    Refusal(ob.ShapeError, "rank 2", node("Gemm"), T(3, 4), T(2, 4, 2)),
    Refusal(ob.ShapeError, "cannot broadcast", node("Gemm"), T(1, 4), T(4, 2), T(3, 2)),
)

SIGNAL, FILTERS = T(1, 2, 4), T(2, 3, 3)
operator(
    "onnx.ConvTranspose",
    Sample(
        node("ConvTranspose", strides=[2, 1], dilations=[1, 2], pads=[1, 2, 2, 1], group=2),
        lambda *xs: references.conv_transpose(*xs, (2, 1), (1, 2), 2)[..., 1:-2, 2:-1],
        T(2, 4, 3, 3),
        T(4, 2, 3, 2),
        T(4),
        dtypes=FLOATS,
    ),
    *(
        Sample(
            node("ConvTranspose", strides=[2], **attributes),
            lambda x, w, kept=kept: references.pad_space(
                references.conv_transpose(x, w, stride=2), [(0, 1)]
            )[..., kept],
            SIGNAL,
            FILTERS,
        )
        for attributes, kept in [
            ({"auto_pad": "SAME_UPPER"}, slice(0, 8)),
            ({"auto_pad": "SAME_LOWER"}, slice(1, 9)),
            ({"output_shape": [6]}, slice(2, 8)),
            ({"output_shape": [1, 3, 10]}, slice(0, 10)),
            ({"output_padding": [1], "pads": [1, 0]}, slice(1, 10)),
        ]
    ),
    Sample(node("ConvTranspose"), lambda *_: np.zeros((0, 3, 6)), T(0, 2, 4), FILTERS),
    Refusal(ob.ShapeError, "leaves nothing", node("ConvTranspose", pads=[3, 3]), SIGNAL, FILTERS),
    Refusal(ob.ShapeError, "the transpose of", node("ConvTranspose"), T(1, 3, 4), FILTERS),
)

DEFORMATION = {"group": 2, "offset_group": 2, "strides": [2, 1], "pads": [1, 0, 0, 1]}
operator(
    "onnx.DeformConv",
    Sample(
        node("DeformConv", **DEFORMATION),
        onnx_reference("DeformConv", **DEFORMATION),
        T(2, 4, 3, 3),
        T(2, 2, 2, 2),
        T(2, 16, 2, 3),
        T(2),
        T(2, 8, 2, 3),
        dtypes=[F32],  # the reference keeps its coordinates in float32
    ),
    Sample(
        node("DeformConv", dilations=[2]),
        lambda x, w, _: references.conv(x, w, dilation=2),
        T(1, 2, 5),
        T(3, 2, 2),
        np.zeros((1, 2, 3), np.float32),
    ),
    Refusal(ob.ShapeError, "the offsets", node("DeformConv"), SIGNAL, T(3, 2, 2), T(1, 2, 4)),
)

BLOCKS = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
EXTENTS = (np.array([3, 4]), np.array([2, 2]))
operator(
    "onnx.Col2Im",
    Sample(node("Col2Im", **BLOCKS), onnx_reference("Col2Im", **BLOCKS), T(2, 8, 6), *EXTENTS),
    Sample(node("Col2Im"), lambda *_: np.zeros((0, 1, 3, 4)), T(0, 4, 6), *EXTENTS),
    Sample(
        node("Col2Im"),
        lambda *_: np.int32([[[1, 5, 4]]]),
        np.int32([[[1, 2], [3, 4]]]),
        np.array([3]),
        np.array([2]),
    ),
    Refusal(ob.ShapeError, "does not hold", node("Col2Im"), T(1, 4, 5), *EXTENTS),
)

UNPOOL = node("MaxUnpool", kernel_shape=[2], strides=[2])
operator(
    "onnx.MaxUnpool",
    Sample(
        UNPOOL,
        lambda x, _: np.array([[[0, x[0, 0, 1], 0, 0, 0, x[0, 0, 2]]]]),
        T(1, 1, 3),
        np.array([[[1, 1, 5]]]),
    ),
    Sample(
        UNPOOL,
        lambda x, *_: np.pad(x, [(0, 0), (0, 0), (2, 0)]),
        T(1, 1, 1),
        np.array([[[2]]]),
        np.array([1, 1, 3]),
    ),
    Refusal(ob.IndexOutOfRangeError, "index 2", UNPOOL, T(1, 1, 1), np.array([[[2]]])),
    Refusal(
        ob.ShapeError, "cannot unpool", UNPOOL, T(1, 1, 1), T(1, 1, 1, dtype=I64), np.array([2])
    ),
)
operator(
    "onnx.LpPool",
    Sample(
        node("LpPool", kernel_shape=[2], strides=[2], p=3, ceil_mode=1),
        lambda x: references.pool(references.lp_norm(3), x, 2, padding=[(0, 1)]),
        T(2, 2, 5),
    ),
    Sample(
        lambda x: ob.grad(node("LpPool", kernel_shape=[2])(x).sum(), [x]),
        lambda _: np.array([[[0.0, 0, 1]]]),
        Given([[[0, 0, 3]]]),
        gradient=False,
    ),
)
for name, reduce in [
    ("GlobalAveragePool", np.mean),
    ("GlobalMaxPool", np.max),
    ("GlobalLpPool", references.lp_norm(2)),
]:
    operator(
        f"onnx.{name}",
        Sample(
            node(name),
            lambda x, reduce=reduce: reduce(x, (2, 3))[..., None, None],
            T(2, 3, 4, 2),
            dtypes=FLOATS,
        ),
        Refusal(ob.ShapeError, "spatial axes", node(name), T(2, 3)),
    )

VECTORS = (T(3), T(3), T(3), T(3, low=0.5))
operator(
    "onnx.BatchNormalization@13",
    Sample(
        node("BatchNormalization@13", spatial=0),
        lambda x, w, b, mean, var: (x - mean) / np.sqrt(var + 1e-5) * w + b,
        T(4, 3, 2),
        *[T(3, 2)] * 3,
        T(3, 2, low=0.5),
    ),
    Sample(
        node("BatchNormalization@13", 5, momentum=0.5),
        lambda x, w, b, mean, var: (
            references.standardize(x, 0) * w + b,
            (mean + x.mean(0)) / 2,
            (var + x.var(0)) / 2,
            x.mean(0),
            x.var(0),
        ),
        T(4, 3),
        *VECTORS,
    ),
)
operator(
    "onnx.InstanceNormalization",
    Sample(
        node("InstanceNormalization"),
        lambda *xs: references.group_norm(*xs, groups=3),
        T(2, 3, 2, 4),
        T(3),
        T(3),
        dtypes=FLOATS,
    ),
)
operator(
    "onnx.GroupNormalization",
    Sample(
        node("GroupNormalization", num_groups=2),
        lambda *xs: references.group_norm(*xs, groups=2),
        T(2, 4, 3),
        T(4),
        T(4),
    ),
    Refusal(
        ob.ShapeError, "0 groups", node("GroupNormalization", num_groups=0), T(2, 3), T(3), T(3)
    ),
)
operator(
    "onnx.GroupNormalization@20",
    Sample(
        node("GroupNormalization@20", num_groups=2),
        lambda x, w, b: references.group_norm(x, w.repeat(3), b.repeat(3), groups=2),
        T(2, 6, 2),
        T(2),
        T(2),
    ),
)
operator(
    "onnx.MeanVarianceNormalization",
    Sample(
        node("MeanVarianceNormalization"),
        lambda x: (x - x.mean((0, 2, 3), keepdims=True)) / (x.std((0, 2, 3), keepdims=True) + 1e-9),
        T(2, 3, 2, 2),
    ),
)
operator(
    "onnx.LpNormalization",
    Sample(
        node("LpNormalization", axis=0, p=1), lambda x: x / np.abs(x).sum(0), T(3, 4), dtypes=FLOATS
    ),
    Sample(
        node("LpNormalization"),
        lambda _: np.array([[0.6, -0.8], [0, 0]]),
        Given([[3e30, -4e30], [0, 0]]),
        gradient=False,
    ),
)
operator(
    "onnx.LRN",
    *(
        Sample(
            node("LRN", size=size, alpha=0.5),
            lambda x, size=size: x / (1 + 0.5 * references.local_mean_square(x, size)) ** 0.75,
            T(2, 5, 3),
        )
        for size in (4, 2**40)
    ),
    Refusal(ob.InvalidArgumentError, "size must be positive", node("LRN", size=0), T(1, 2, 3)),
)
