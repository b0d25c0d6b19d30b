import numpy as np

import outboard as ob
from support.table import F32, Refusal, Sample, T, node, operator


def ints(*lists):
    return [np.int64(values) for values in lists]


def spread(x, size, mode):
    """DepthToSpace, one channel at a time."""
    batch, channels, height, width = x.shape
    depth = channels // size**2
    y = np.zeros((batch, depth, height * size, width * size))
    for channel in range(channels):
        if mode == "DCR":
            row, column, target = np.unravel_index(channel, (size, size, depth))
        else:
            target, row, column = np.unravel_index(channel, (depth, size, size))
        y[:, target, row::size, column::size] = x[:, channel]
    return y


def stacked(x, mode):
    """SpaceToDepth with blocks of 2."""
    corners = [x[:, :, row::2, column::2] for row in (0, 1) for column in (0, 1)]
    return np.stack(corners, 1 if mode == "DCR" else 2).reshape(len(x), -1, *corners[0].shape[2:])


def computed_shape(x):
    """Works out a shape as exported models do. Only one that folds is known while tracing."""
    extents = node("Shape")(x)
    rows = node("Unsqueeze@12", axes=[0])(node("Gather")(extents, np.int64(-1)))
    shape = ob.concatenate([rows, node("Slice")(extents, *ints([0], [1])), *ints([-1])])
    spare = node("Size")(x) // ob.prod(shape[:2])
    return np.int64(node("Reshape")(x, ob.where(shape == -1, spare, shape)).shape)


operator(
    "onnx.Size",
    Sample(node("Size"), lambda x: x.size, T(2, 3), gradient=False),
    Sample(lambda x: ob.asarray(computed_shape(x)), lambda x: np.int64([40, 2, 30]), T(2, 30, 40)),
)
operator(
    "onnx.Flatten",
    Sample(node("Flatten", axis=-1), lambda x: x.reshape(6, 4), T(2, 3, 4)),
    Sample(node("Flatten", axis=0), lambda x: x.reshape(1, 1), T()),
    Refusal(ob.ShapeError, "axis -3 is out of range", node("Flatten", axis=-3), T(2, 3)),
)
operator(
    "onnx.Squeeze@12",
    Sample(node("Squeeze@12", axes=[-1]), lambda x: x[..., 0], T(1, 3, 1)),
    Sample(node("Squeeze@12"), np.squeeze, T(1, 3, 1)),
)
operator(
    "onnx.Unsqueeze@12", Sample(node("Unsqueeze@12", axes=[2, 0]), lambda x: x[None, :, None], T(3))
)
operator(
    "onnx.Tile",
    Sample(node("Tile"), np.tile, T(2, 1, 3), *ints([2, 3, 1])),
    Refusal(ob.ShapeError, "for each axis", node("Tile"), T(2, 3), *ints([2])),
)
operator(
    "onnx.Split@12",
    Sample(node("Split@12", 2, split=[1, 2], axis=1), lambda x: np.split(x, [1], 1), T(2, 3)),
    Sample(node("Split@12", 2), lambda x: np.split(x, 2), T(4)),
    Refusal(ob.ShapeError, "2 equal parts", node("Split@12", 2), T(3)),
)
operator(
    "onnx.Slice",
    Sample(node("Slice"), lambda x, *_: x[1:], T(3, 2), *ints([1], [2**63 - 1])),
    Sample(
        node("Slice"),
        lambda x, *_: x[:2, ::-2],
        *(T(3, 5), *ints([-1, -9], [-(2**63), -1], [-1, 0], [-2, 1])),
    ),
    Sample(node("Slice"), lambda x, *_: x[:1], T(3), *ints([-9], [-9], [0], [-1])),
    Sample(ob.flip, np.flip, T(2, 3)),
    Refusal(ob.ShapeError, "as many of each", node("Slice"), T(3, 3), *ints([0, 0], [1])),
    Refusal(ob.InvalidArgumentError, "cannot be 0", node("Slice"), T(3), *ints([0], [1], [0], [0])),
)
operator(
    "onnx.Slice@9",
    Sample(node("Slice@9", starts=[1], ends=[-1], axes=[1]), lambda x: x[:, 1:-1], T(2, 4)),
)
operator(
    "onnx.Pad@10",
    Sample(
        node("Pad@10", pads=[1, 0, 0, 2], value=1.5),
        lambda x: np.pad(x, [(1, 0), (0, 2)], constant_values=1.5),
        T(2, 2),
    ),
    Sample(node("Pad@10", pads=[1, 2], mode="edge"), lambda x: np.pad(x, (1, 2), "edge"), T(2)),
)
operator(
    "onnx.CenterCropPad",
    Sample(
        node("CenterCropPad", axes=[-1, 0]),
        lambda x, _: np.pad(x[1:3], [(0, 0), (0, 0), (1, 2)]),
        *(T(5, 2, 2), *ints([5, 2])),
    ),
    Refusal(ob.ShapeError, "cannot have the shape", node("CenterCropPad"), T(2, 2), *ints([3])),
)
operator(
    "onnx.DepthToSpace",
    Sample(node("DepthToSpace", blocksize=2), lambda x: spread(x, 2, "DCR"), T(1, 8, 2, 3)),
    Sample(
        node("DepthToSpace", blocksize=2, mode="CRD"), lambda x: spread(x, 2, "CRD"), T(1, 8, 2, 3)
    ),
    Refusal(ob.ShapeError, "blocks of size 2", node("DepthToSpace", blocksize=2), T(1, 6, 1, 1)),
)
operator(
    "onnx.SpaceToDepth",
    Sample(node("SpaceToDepth", blocksize=2), lambda x: stacked(x, "DCR"), T(1, 3, 2, 4)),
    Sample(
        node("SpaceToDepth", blocksize=2, mode="CRD"), lambda x: stacked(x, "CRD"), T(1, 3, 2, 4)
    ),
    Refusal(ob.ShapeError, "blocks of size 0", node("SpaceToDepth", blocksize=0), T(1, 1, 2, 2)),
)
operator(
    "onnx.ConstantOfShape",
    Sample(node("ConstantOfShape"), lambda shape: np.zeros(shape, F32), *ints([2, 3])),
    Sample(node("ConstantOfShape", value=np.int8([7])), lambda _: np.int8(7), *ints([])),
    Refusal(ob.ShapeError, "negative", node("ConstantOfShape"), *ints([-1])),
)
operator(
    "onnx.EyeLike",
    Sample(node("EyeLike", k=-1), lambda x: np.eye(3, 2, -1), T(3, 2), gradient=False),
    Sample(node("EyeLike", dtype=np.dtype(bool)), lambda x: np.eye(2, dtype=bool), T(2, 2)),
    Refusal(ob.ShapeError, "rank 2", node("EyeLike"), T(3)),
)
LABELS = np.int64([0, -1, 3, -4])
operator(
    "onnx.OneHot",
    Sample(
        node("OneHot", axis=0),
        lambda _, depth, values: values[[[1, 0, 0, 0], [0, 0, 0, 0], [0, 1, 0, 0]],],
        *(LABELS, np.float32(3), T(2)),
    ),
    Refusal(ob.ShapeError, "must be a pair", node("OneHot"), LABELS, np.int64(3), T(3)),
    Refusal(ob.InvalidArgumentError, "negative", node("OneHot"), LABELS, np.int64(-3), T(2)),
    Refusal(ob.IndexOutOfRangeError, "index 3", lambda labels: ob.one_hot(labels, 3), LABELS[:3]),
)
operator(
    "onnx.OneHot@10",
    Sample(
        node("OneHot@10"),
        lambda _, depth, values: values[[[1, 0], [0, 0]],],
        *(LABELS[:2], np.int64(2), T(2)),
    ),
)
