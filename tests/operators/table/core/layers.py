from functools import partial

import numpy as np
import scipy.special

import outboard as ob
from support import references
from support.table import (
    ALL,
    F16,
    F32,
    F64,
    FLOATS,
    I32,
    I64,
    Given,
    Refusal,
    Sample,
    T,
    node,
    operator,
)

operator(
    "onnx.MatMul",
    Sample(ob.matmul, np.matmul, T(3, 4), T(4, 5), dtypes=ALL),
    *(
        Sample(ob.matmul, np.matmul, T(*a), T(*b))
        for a, b in [
            ((4,), (4,)),
            ((4,), (2, 4, 3)),
            ((2, 3, 4), (4,)),
            ((2, 3, 4), (4, 5)),
            ((3, 4), (2, 4, 5)),
            ((2, 1, 3, 4), (3, 4, 2)),
            ((3, 0), (0, 2)),
            ((0, 3), (3, 2)),
            ((3, 1), (1, 2)),
        ]
    ),
    *(
        Sample(product, product, T(2, 3, 4, 4), T(2, 3, 4, 4), dtypes=[F32, I32])
        for product in [
            lambda a, b: a.mT @ b.mT,
            lambda a, b: a.swapaxes(1, 2)[0] @ b.swapaxes(1, 2)[1].mT,
            lambda a, b: a[::-1, :, 1:, ::2] @ b[..., ::-2, 1:],
        ]
    ),
    Sample(ob.matmul, np.matmul, T(2, 3000, low=1), T(3000, 2, low=1), dtypes=[F16]),
    Refusal(
        ob.ShapeError,
        r"^MatMul at layers.py:\d+: cannot multiply float32\[32, 64\] \(x\) "
        r"by float32\[128, 10\] \(w\): 64 != 128$",
        lambda x, w: x @ w,
        T(32, 64),
        T(128, 10),
    ),
    Refusal(ob.ShapeError, "do not broadcast", ob.matmul, T(2, 1, 1), T(3, 1, 1)),
    Refusal(ob.ShapeError, "scalar", ob.matmul, T(), T(1)),
)


def conv(*inputs, dtypes=(F32, F64), **settings):
    return Sample(
        partial(ob.conv, **settings), partial(references.conv, **settings), *inputs, dtypes=dtypes
    )


operator(
    "onnx.Conv",
    conv(T(2, 3, 5, 6), T(4, 3, 3, 2), T(4), padding=1, dtypes=FLOATS),
    conv(T(2, 2, 9), T(3, 2, 3), stride=2, dilation=2, padding=[(0, 3)]),
    conv(
        T(2, 4, 7, 6),
        T(6, 2, 2, 3),
        stride=(3, 2),
        dilation=(2, 1),
        padding=(2, 0),
        groups=2,
        dtypes=FLOATS,
    ),
    conv(T(1, 3, 4, 4), T(3, 1, 3, 3), padding=4, groups=3),
    conv(T(2, 2, 4, 3, 5), T(2, 2, 2, 1, 3), T(2), stride=(1, 2, 2), padding=(1, 0, 1)),
    conv(T(1, 4, 3, 4, 3), T(2, 2, 2, 2, 2), dilation=(1, 2, 1), groups=2),
    conv(T(1, 1, 3, 3), T(1, 1, 1, 1), stride=2**40),
    Sample(
        partial(ob.conv, padding="same", stride=2),
        partial(references.conv, padding=[(0, 1)], stride=2),
        T(1, 2, 6),
        T(2, 2, 3),
    ),
    Sample(
        node("Conv", auto_pad="SAME_LOWER"),
        partial(references.conv, padding=[(1, 0)]),
        T(1, 2, 6),
        T(2, 2, 2),
    ),
    Sample(ob.conv, lambda x, w: np.zeros((0, 4, 3)), T(0, 2, 5), T(4, 2, 3)),
    Refusal(ob.ShapeError, "3 channels != 2", ob.conv, T(1, 3, 5), T(4, 2, 3)),
    Refusal(ob.ShapeError, "does not fit", ob.conv, T(1, 1, 2), T(1, 1, 3)),
    Refusal(ob.ShapeError, "spatial axes", ob.conv, T(1, 1), T(1, 1)),
    Refusal(ob.ShapeError, "each channel", ob.conv, T(1, 1, 3), T(2, 1, 3), T(3)),
    Refusal(
        ob.InvalidArgumentError,
        "strides must be 1 positive",
        partial(ob.conv, stride=0),
        T(1, 1, 3),
        T(1, 1, 3),
    ),
    Refusal(ob.DtypeError, "needs floats", ob.conv, T(1, 1, 3, dtype=I32), T(1, 1, 3, dtype=I32)),
)


def pool(function, reduce, x, dtypes=(F32,), fill=np.nan, **settings):
    reference = partial(references.pool, reduce, fill=fill, **settings)
    return Sample(partial(function, **settings), reference, x, dtypes=dtypes)


operator(
    "onnx.MaxPool",
    pool(ob.max_pool, np.nanmax, T(2, 3, 5, 6), FLOATS, size=2),
    pool(ob.max_pool, np.nanmax, T(8, 16, 7, 7), size=3, stride=2, padding=1),
    pool(ob.max_pool, np.nanmax, T(1, 2, 9), size=2, stride=1, dilation=3),
    pool(ob.max_pool, np.nanmax, T(1, 2, 4, 3, 4), size=(2, 1, 3), stride=1),
    pool(ob.max_pool, np.nanmax, T(0, 2, 4), size=2),
    Sample(
        lambda x: ob.max_pool(x, 2, padding=1),
        lambda x: np.int8([[[-128, 3]]]),
        np.int8([[[-128, 3, -5]]]),
    ),
    Sample(
        partial(ob.max_pool, size=2, ceil_mode=True),
        partial(references.pool, np.nanmax, size=2, padding=[(0, 1)]),
        T(1, 2, 5),
    ),
    *(
        Sample(
            node("MaxPool", 2, kernel_shape=[2, 2], pads=[0, 1, 0, 0], storage_order=order),
            lambda x, found=found: (np.int8([[[[-128, 7]], [[2, 2]]]]), np.array(found)),
            np.int8([[[[-128, 7], [-128, 7]], [[1, 0], [2, 2]]]]),
        )
        for order, found in enumerate([[[[[0, 1]], [[6, 6]]]], [[[[0, 2]], [[5, 5]]]]])
    ),
    Refusal(ob.ShapeError, "does not fit", partial(ob.max_pool, size=3), T(1, 1, 2)),
)
operator(
    "onnx.AveragePool",
    pool(ob.avg_pool, np.mean, T(2, 3, 5, 6), FLOATS, fill=0, size=3, stride=2, padding=1),
    pool(
        partial(ob.avg_pool, count_include_pad=False),
        np.nanmean,
        T(1, 2, 5, 4),
        size=3,
        stride=1,
        padding=1,
    ),
    pool(ob.avg_pool, np.mean, T(1, 1, 4, 4, 2), size=2),
    Sample(
        partial(ob.avg_pool, size=2, ceil_mode=True),
        partial(references.pool, np.nanmean, size=2, padding=[(0, 1)]),
        T(1, 2, 5),
    ),
    Refusal(
        ob.InvalidArgumentError,
        "none negative",
        partial(ob.avg_pool, size=1, padding=-1),
        T(1, 1, 4),
    ),
)

for name, function, reference in [
    ("onnx.Softmax", ob.softmax, scipy.special.softmax),
    ("onnx.LogSoftmax", ob.log_softmax, scipy.special.log_softmax),
]:
    operator(
        name,
        Sample(function, partial(reference, axis=-1), T(3, 5), dtypes=FLOATS),
        Sample(partial(function, axis=1), partial(reference, axis=1), T(2, 3, 4)),
        Sample(function, reference, Given([1000, 1001, -np.inf]), gradient=False),
        Sample(function, lambda x: x, T(3, 0)),
        Refusal(ob.ShapeError, "axis 2 is out of range", partial(function, axis=2), T(3, 4)),
    )


def losses(logits, labels):
    return -np.take_along_axis(scipy.special.log_softmax(logits, -1), labels[..., None], -1)[..., 0]


LABELS = np.array([2, -100, 0, 2])
operator(
    "outboard.CrossEntropy",
    Sample(
        ob.cross_entropy,
        lambda *xs: losses(*xs).mean(),
        T(4, 3),
        T(4, low=0, high=3, dtype="u1"),
        dtypes=FLOATS,
    ),
    Sample(
        partial(ob.cross_entropy, reduction="none"),
        losses,
        T(2, 4, 3),
        T(2, 4, low=0, high=3, dtype=I64),
    ),
    Sample(
        partial(ob.cross_entropy, reduction="sum"),
        lambda *xs: losses(*xs).sum(),
        T(0, 3),
        T(0, dtype=I64),
    ),
    Sample(
        ob.cross_entropy,
        lambda *_: np.float64(2000),
        Given([[1000, -1000, -np.inf]]),
        np.array([1]),
        gradient=False,
    ),
    Sample(
        lambda x, w: ob.cross_entropy(x, LABELS, weight=w, ignore_index=-100),
        lambda x, w: np.average(losses(x[[0, 2, 3]], LABELS[[0, 2, 3]]), weights=w[[2, 0, 2]]),
        T(4, 3),
        T(3, low=0.5),
    ),
    Refusal(
        ob.IndexOutOfRangeError, "label -100 is out of range", ob.cross_entropy, T(4, 3), LABELS
    ),
    Refusal(
        ob.IndexOutOfRangeError, "label 3 is out of range", ob.cross_entropy, T(1, 3), np.array([3])
    ),
    Refusal(ob.ShapeError, "one label for each row", ob.cross_entropy, T(4, 3), T(3, dtype=I64)),
    Refusal(ob.DtypeError, "integer label", ob.cross_entropy, T(4, 3), T(4)),
    Sample(
        partial(ob.cross_entropy, axis=0, label_smoothing=0.25),
        lambda x, t: -((0.75 * t + 0.25 / 3) * scipy.special.log_softmax(x, 0)).sum(0).mean(),
        T(3, 4),
        T(3, 4, low=0, high=1),
    ),
    Refusal(ob.DtypeError, "floats for labels", ob.cross_entropy, T(4, 3), T(4, 3, dtype=I64)),
    Refusal(
        ob.InvalidArgumentError,
        "ignore_index needs integer labels",
        partial(ob.cross_entropy, ignore_index=0),
        *(T(4, 3), T(4, 3)),
    ),
    Refusal(
        ob.InvalidArgumentError,
        r"label_smoothing must be in \[0, 1\], not 1.5",
        partial(ob.cross_entropy, label_smoothing=1.5),
        *(T(4, 3), T(4, 3)),
    ),
)
operator(
    "outboard.BinaryCrossEntropy",
    Sample(
        ob.binary_cross_entropy,
        lambda x, t: np.mean(np.logaddexp(0, x) - t * x),
        T(4, 3),
        T(4, 3, low=0, high=1),
    ),
    Refusal(ob.ShapeError, "and the targets", ob.binary_cross_entropy, T(4, 1), T(4)),
)
operator(
    "onnx.LayerNormalization",
    Sample(
        ob.layer_norm,
        lambda x, w, b: references.standardize(x, -1) * w + b,
        T(2, 3, 5),
        T(5),
        T(5),
        dtypes=FLOATS,
    ),
    Sample(
        partial(ob.layer_norm, axis=1, eps=0.1),
        lambda x: references.standardize(x, (1, 2), 0.1),
        T(2, 3, 5),
    ),
    Sample(
        ob.layer_norm,
        lambda x: references.standardize(x, -1),
        T(2, 9, low=-900, high=900),
        dtypes=[F16],
    ),
    Refusal(ob.ShapeError, "cannot broadcast", ob.layer_norm, T(2, 3), T(4)),
)
operator(
    "onnx.RMSNormalization",
    Sample(
        ob.rms_norm,
        lambda x, w: w * x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5),
        T(3, 5),
        T(5),
        dtypes=FLOATS,
    ),
)

CHANNELS = (T(4, 3, 2), T(3), T(3), T(3), T(3, low=0.5))
operator(
    "onnx.BatchNormalization",
    Sample(
        ob.batch_norm,
        lambda x, w, b, mean, var: (((x.mT - mean) / np.sqrt(var + 1e-5) * w + b).mT, mean, var),
        *CHANNELS,
        dtypes=FLOATS,
    ),
    Sample(
        partial(ob.batch_norm, training=True),
        lambda x, w, b, mean, var: (
            (references.standardize(x, (0, 2)).mT * w + b).mT,
            0.9 * mean + 0.1 * x.mean((0, 2)),
            0.9 * var + 0.1 * x.var((0, 2)),
        ),
        *CHANNELS,
    ),
    Refusal(ob.ShapeError, "each channel", ob.batch_norm, T(4, 2), *CHANNELS[1:]),
)
