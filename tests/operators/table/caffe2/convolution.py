from functools import partial

import numpy as np

import outboard as ob
from support import references
from support.table import FLOATS, Refusal, Sample, T, node, operator


def sample(name, arguments, reference, *inputs, **options):
    """`reference` has the channels first, whatever the order of the operator."""

    def channels_last(*arrays):
        moved = [np.moveaxis(x, -1, 1) if x.ndim > 1 else x for x in arrays]
        return np.moveaxis(reference(*moved), 1, -1)

    expected = channels_last if arguments.get("order") == "NHWC" else reference
    return Sample(node(f"caffe2.{name}", **arguments), expected, *inputs, **options)


def conv(**settings):
    return partial(references.conv, **settings)


def pool(reduce, size, stride=1, **settings):
    return partial(references.pool, reduce, size=size, stride=stride, **settings)


def refusal(error, message, name, arguments, *inputs):
    return Refusal(error, message, node(f"caffe2.{name}", **arguments), *inputs)


SIDES = {"pad_t": 1, "pad_l": 0, "pad_b": 2, "pad_r": 1}
IMAGE, FILTER = T(1, 2, 5, 6), T(2, 2, 3, 3)

operator(
    "caffe2.Conv",
    sample(
        "Conv",
        {"kernel_h": 3, "kernel_w": 2, "stride_h": 2, "stride_w": 1, "order": "NHWC", **SIDES},
        conv(stride=(2, 1), padding=[(1, 2), (0, 1)]),
        T(2, 5, 4, 3),
        T(2, 3, 2, 3),
        T(2),
    ),
    sample(
        "Conv",
        {"kernel": 3, "pad": 1, "dilation": 2, "activation": "Relu"},
        lambda x, w: np.maximum(references.conv(x, w, padding=1, dilation=2), 0),
        IMAGE,
        FILTER,
    ),
    refusal(ob.ShapeError, r"as a window of \[2, 2\]", "Conv", {"kernel": 2}, IMAGE, FILTER),
    refusal(ob.InvalidArgumentError, "all of pad_t, pad_l", "Conv", {"pad_t": 1}, IMAGE, FILTER),
    refusal(
        ob.InvalidArgumentError, "legacy_pad", "Conv", {"pad": 1, "legacy_pad": 2}, IMAGE, FILTER
    ),
    refusal(ob.GraphError, "activation", "Conv", {"activation": "Tanh"}, IMAGE, FILTER),
    refusal(ob.GraphError, "'stride' must be int", "Conv", {"stride": "2"}, IMAGE, FILTER),
)
operator(
    "caffe2.Conv1D",
    sample(
        "Conv1D",
        {"kernels": [2], "legacy_pad": 2, "group": 2},
        conv(padding=[(0, 1)], groups=2),
        T(2, 4, 5),
        T(2, 2, 2),
    ),
    sample(
        "Conv1D",
        {"kernels": [1], "strides": [3], "legacy_pad": 2},
        lambda x, w: references.conv(x[..., 1:], w, stride=3),
        T(1, 2, 6),
        T(2, 2, 1),
    ),
)
operator("caffe2.Conv2D", sample("Conv2D", {"kernel": 3, "legacy_pad": 1}, conv(), IMAGE, FILTER))
operator(
    "caffe2.Conv3D",
    sample(
        "Conv3D",
        {"kernels": [2, 1, 2], "pads": [1, 0, 0, 0, 0, 1], "order": "NHWC"},
        conv(padding=[(1, 0), (0, 0), (0, 1)]),
        T(1, 3, 2, 3, 2),
        T(2, 2, 1, 2, 2),
    ),
)
operator(
    "caffe2.ConvTranspose",
    sample(
        "ConvTranspose",
        {"kernel": 3, "stride": 2, "adj_h": 1, "adj_w": 0, "group": 2, "order": "NHWC", **SIDES},
        lambda *xs: references.conv_transpose(*xs, stride=2, groups=2)[..., 1:-1, :-1],
        T(2, 3, 2, 4),
        T(4, 3, 3, 1),
        T(2),
    ),
    sample(
        "ConvTranspose",
        {"kernel": 3, "stride": 2, "adj": 1, "legacy_pad": 2},
        lambda x, w: references.pad_space(references.conv_transpose(x, w, stride=2), [(0, 1)] * 2),
        IMAGE,
        FILTER,
    ),
    refusal(ob.InvalidArgumentError, "dilation", "ConvTranspose", {"dilation": 2}, IMAGE, FILTER),
    refusal(ob.InvalidArgumentError, "adj must be", "ConvTranspose", {"adj": -1}, IMAGE, FILTER),
)

for family, reduce in [("MaxPool", np.nanmax), ("AveragePool", np.nanmean)]:
    operator(
        f"caffe2.{family}",
        sample(
            family,
            {"kernel": 3, "stride": 2, "legacy_pad": 3},
            pool(reduce, 3, 2, padding=[(0, 0), (0, 1)]),
            IMAGE,
        ),
        sample(
            family,
            {"kernel": 2, "stride": 2, "pad": 1, "legacy_pad": 3},
            pool(reduce, 2, 2, padding=1),
            IMAGE,
        ),
        sample(family, {"global_pooling": 1, "order": "NHWC"}, pool(reduce, (2, 5)), IMAGE),
        refusal(ob.InvalidArgumentError, "window must be 2 positive", family, {}, IMAGE),
        refusal(
            ob.InvalidArgumentError,
            "global_pooling",
            family,
            {"global_pooling": 1, "pad": 1},
            IMAGE,
        ),
    )
    for rank in (1, 2, 3):
        name = f"{family}{rank}D"
        arguments = {"kernels": [2] * rank, "pads": [1] * rank + [0] * rank}
        reference = pool(reduce, 2, padding=[(1, 0)] * rank)
        if family == "AveragePool":
            arguments["count_include_pad"], reference = 1, partial(reference, fill=0)
        operator(f"caffe2.{name}", sample(name, arguments, reference, T(1, 2, *[3] * rank)))

operator(
    "caffe2.LpPool",
    sample("LpPool", {"kernel": 2}, pool(references.lp_norm(2), 2), IMAGE, dtypes=FLOATS),
    sample(
        "LpPool",
        {"kernel": 2, "pad": 1, "p": 3.0, "order": "NHWC"},
        pool(references.lp_norm(3), 2, padding=1),
        IMAGE,
    ),
    refusal(ob.InvalidArgumentError, "p must be positive", "LpPool", {"kernel": 2, "p": 0}, IMAGE),
)
