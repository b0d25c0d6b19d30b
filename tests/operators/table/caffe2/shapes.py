import numpy as np

import outboard as ob
from support.table import Refusal, Sample, T, node, operator


def c2(name, outputs=1, **arguments):
    return node(f"caffe2.{name}", outputs, **arguments)


def measuring(function, expected, x):
    return Sample(function, lambda x: np.int64(expected), x, gradient=False)


operator(
    "caffe2.Shape",
    measuring(c2("Shape"), [2, 0, 3], T(2, 0, 3)),
    measuring(c2("Shape", axes=[1, 1, 0]), [3, 3, 2], T(2, 3)),
    Refusal(ob.ShapeError, "axis 2 is out of range", c2("Shape", axes=[2]), T(2, 3)),
)
operator("caffe2.Size", measuring(c2("Size"), 6, T(2, 3)))
operator(
    "caffe2.Reshape",
    Sample(c2("Reshape", 2, shape=[-1, 0]), lambda x: (x.reshape(8, 3), x.shape), T(4, 3, 2)),
    Sample(
        c2("Reshape", 2),
        lambda x, _: (x.reshape(0, 0, 5), np.int32(x.shape)),
        T(2, 0),
        np.int32([0, -1, 5]),
    ),
    Refusal(ob.ShapeError, "cannot reshape", c2("Reshape", shape=[6, 0]), T(6)),
    Refusal(ob.GraphError, "either as an input", c2("Reshape", shape=[6]), T(6), np.int32([6])),
)
operator(
    "caffe2.ResizeLike",
    Sample(c2("ResizeLike"), lambda x, like: x.reshape(3, 2), T(6), T(3, 2)),
    Refusal(ob.ShapeError, "cannot reshape", c2("ResizeLike"), T(5), T(3, 2)),
)
operator(
    "caffe2.Flatten",
    Sample(c2("Flatten"), lambda x: x.reshape(2, 12), T(2, 3, 4)),
    Sample(c2("Flatten", axis=2), lambda x: x.reshape(6, 1), T(2, 3)),
    Refusal(ob.ShapeError, "axis 3 is out of range", c2("Flatten", axis=3), T(2, 3)),
)
operator("caffe2.FlattenToVec", Sample(c2("FlattenToVec"), np.ravel, T(2, 3)))
operator(
    "caffe2.MergeDim",
    Sample(c2("MergeDim"), lambda x: x.reshape(6, 4), T(2, 3, 4)),
    Refusal(ob.ShapeError, "rank 2 or more", c2("MergeDim"), T(2)),
)
operator(
    "caffe2.PrependDim",
    Sample(c2("PrependDim", dim_size=2), lambda x: x.reshape(2, 3, 4), T(6, 4)),
    Refusal(ob.ShapeError, "into 0 equal parts", c2("PrependDim", dim_size=0), T(6)),
)
operator(
    "caffe2.ExpandDims",
    Sample(c2("ExpandDims", dims=[2, 0, 0]), lambda x: x[None, :, None], T(2, 3)),
)
operator(
    "caffe2.Squeeze",
    Sample(c2("Squeeze", dims=[2, 0, 2]), lambda x: x[0, :, 0], T(1, 3, 1, 1)),
    Refusal(ob.ShapeError, "cannot squeeze", c2("Squeeze", dims=[0]), T(2)),
)
operator(
    "caffe2.Transpose",
    Sample(c2("Transpose"), np.transpose, T(2, 3, 4)),
    Sample(c2("Transpose", axes=[1, 2, 0]), lambda x: x.transpose(1, 2, 0), T(2, 3, 4)),
)
operator(
    "caffe2.NCHW2NHWC", Sample(c2("NCHW2NHWC"), lambda x: x.transpose(0, 2, 3, 1), T(1, 2, 3, 4))
)
operator(
    "caffe2.NHWC2NCHW",
    Sample(c2("NHWC2NCHW"), lambda x: x.transpose(0, 3, 1, 2), T(1, 2, 3, 4)),
    Refusal(ob.ShapeError, "rank 3 or more", c2("NHWC2NCHW"), T(2, 3)),
)
SHUFFLED = [0, 3, 1, 4, 2, 5]
operator(
    "caffe2.ChannelShuffle",
    Sample(c2("ChannelShuffle", group=2, kernel=1), lambda x: x[:, SHUFFLED], T(2, 6, 1, 2)),
    Sample(c2("ChannelShuffle", group=2, order="NHWC"), lambda x: x[..., SHUFFLED], T(1, 2, 2, 6)),
    Refusal(ob.ShapeError, "4 equal groups", c2("ChannelShuffle", group=4), T(1, 6, 1, 1)),
)
operator(
    "caffe2.Expand",
    Sample(c2("Expand"), lambda x, _: x * np.ones((2, 3, 4)), T(3, 1), np.int64([2, -1, 4])),
    Refusal(ob.ShapeError, "cannot broadcast", c2("Expand"), T(3), np.int64([2])),
)
operator(
    "caffe2.Tile",
    Sample(c2("Tile", tiles=3, axis=-1), lambda x: np.tile(x, 3), T(2, 2)),
    Sample(
        c2("Tile", tiles=5, axis=1),
        lambda x, *_: np.tile(x, (2, 1)),
        *(T(2, 3), np.int32([2]), np.int32([0])),
    ),
    Refusal(ob.GraphError, "needs 'tiles' and 'axis'", c2("Tile", tiles=2), T(2)),
    Refusal(ob.ShapeError, "0 or more", c2("Tile", tiles=-1, axis=0), T(2)),
)
for name in ("Concat", "DepthConcat"):
    operator(
        f"caffe2.{name}",
        Sample(
            c2(name, 2, order="NHWC"),
            lambda *xs: (np.concatenate(xs, 3), np.int32([2, 1])),
            *(T(1, 2, 2, 2), T(1, 2, 2, 1)),
        ),
        Sample(
            c2(name, 2, axis=-1, add_axis=1),
            lambda *xs: (np.stack(xs, -1), np.int32([1, 1])),
            *(T(2, 3), T(2, 3)),
        ),
        Refusal(ob.ShapeError, "cannot join", c2(name), T(2, 3), T(3, 3)),
    )
for name in ("Split", "DepthSplit"):
    operator(
        f"caffe2.{name}",
        Sample(c2(name, 2, split=[1, 3]), lambda x: np.split(x, [1], 1), T(2, 4)),
        Sample(c2(name, 2, axis=0), lambda x, _: np.split(x, [2]), T(3), np.int32([2, 1])),
        Sample(c2(name, 3, axis=0, add_axis=1), list, T(3, 2)),
        Refusal(ob.ShapeError, "2 equal parts", c2(name, 2), T(2, 3)),
        Refusal(ob.InvalidArgumentError, "3 sizes for 2", c2(name, 2, split=[1, 1, 1]), T(2, 3)),
    )
operator(
    "caffe2.Slice",
    Sample(c2("Slice", starts=[0, -4], ends=[-1, -2]), lambda x: x[:, 2:4], T(2, 5)),
    Sample(c2("Slice"), lambda x, *_: x[1:], T(3, 2), np.int32([1]), np.int32([9])),
    Refusal(ob.ShapeError, r"from \[2\] to \[1\]", c2("Slice", starts=[2], ends=[1]), T(3)),
    Refusal(ob.GraphError, "needs 'ends'", c2("Slice", starts=[0]), T(3)),
)
operator(
    "caffe2.PadImage",
    Sample(
        c2("PadImage", pads=[1, 0, 2, 3], value=1.5),
        lambda x: np.pad(x, [(0, 0), (0, 0), (1, 2), (0, 3)], constant_values=1.5),
        T(1, 2, 2, 2),
    ),
    Sample(
        c2("PadImage", pad=1, mode="edge", order="NHWC"),
        lambda x: np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "edge"),
        T(1, 2, 3, 2),
    ),
    Sample(
        c2("PadImage", pad_t=0, pad_l=2, pad_b=0, pad_r=-1, mode="reflect"),
        lambda x: x[..., [2, 1, 0, 1]],
        T(1, 1, 2, 3),
    ),
    Refusal(ob.InvalidArgumentError, "Caffe2 ignores", c2("PadImage", pad_t=1), T(1, 1, 2, 2)),
    Refusal(ob.GraphError, "'stride' must be 1", c2("PadImage", stride=2), T(1, 1, 2, 2)),
    Refusal(ob.InvalidArgumentError, "top, left", c2("PadImage", pads=[1, 1]), T(1, 1, 2, 2)),
)
