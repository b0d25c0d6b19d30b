import numpy as np

import outboard as ob
from support.table import (
    ALL,
    BOOL,
    F32,
    F64,
    I32,
    I64,
    INTEGERS,
    Refusal,
    Sample,
    T,
    node,
    operator,
)


def like_numpy(expression, *inputs, dtypes=(F32,)):
    """`expression` takes a module, ob or np, and then the inputs."""
    return Sample(
        lambda *xs: expression(ob, *xs), lambda *xs: expression(np, *xs), *inputs, dtypes=dtypes
    )


def ints(*values):
    return np.array(values, np.int64)


operator(
    "onnx.Constant",
    like_numpy(lambda m, x: x + np.float32([1, 2, 3]), T(3)),
    like_numpy(lambda m: m.asarray([1, 2], np.uint8)),
    Sample(node("Constant", value_float=1.5), lambda: np.float32(1.5)),
    Sample(node("Constant", value_ints=[1, 2]), lambda: ints(1, 2)),
    Refusal(ob.GraphError, "exactly one attribute", node("Constant")),
)
operator(
    "onnx.Range",
    like_numpy(lambda m: m.arange(5)),
    like_numpy(lambda m: m.arange(3000, -4, -2, dtype=np.int32)),
    like_numpy(lambda m: m.arange(0.5, 2, 0.25)),
    like_numpy(lambda m: m.arange(0.1, 2, 0.3, dtype=np.float64), dtypes=[F64]),
    like_numpy(lambda m: m.arange(3, 1)),
    like_numpy(lambda m, stop: m.arange(stop), np.int64(4)),
    Refusal(ob.InvalidArgumentError, "in steps of 0", lambda: ob.arange(0, 5, 0)),
)
operator(
    "onnx.Shape", Sample(node("Shape", start=1), lambda x: ints(3, 0), T(2, 3, 0), gradient=False)
)
operator(
    "onnx.Reshape",
    like_numpy(lambda m, x: x.reshape(4, -1), T(2, 3, 4), dtypes=ALL),
    like_numpy(lambda m, x: x.T.reshape(2, 2, 6), T(2, 3, 4)),
    like_numpy(lambda m, x: x[:, ::2].reshape(2, 1, 2, 2, 2), T(2, 3, 4)),
    like_numpy(lambda m, x: x.reshape(()), T(1, 1)),
    like_numpy(lambda m, x: x.reshape(3, 0), T(0, 2)),
    like_numpy(lambda m, x: x.flatten(), T()),
    Sample(node("Reshape"), lambda x, _: x.reshape(2, 12), T(2, 3, 4), ints(0, -1)),
    Refusal(
        ob.ShapeError,
        r"cannot reshape float32\[2, 3\].* to \[4, -1\]",
        lambda x: x.reshape(4, -1),
        T(2, 3),
    ),
    Refusal(ob.ShapeError, "cannot reshape", lambda x: x.reshape(-1, -1), T(1)),
    Refusal(ob.LimitError, "rank 17", lambda x: x.reshape([1] * 17), T(1)),
    Refusal(ob.DtypeError, "integers for the shape", node("Reshape"), T(2), T(1)),
)
operator(
    "onnx.Transpose",
    like_numpy(lambda m, x: x.transpose(2, 0, -2), T(2, 3, 4), dtypes=ALL),
    like_numpy(lambda m, x: x.T, T(2, 0, 4)),
    like_numpy(lambda m, x: x.T, T()),
    Refusal(ob.ShapeError, "not an order", lambda x: x.transpose(1, 0), T(2, 3, 4)),
)
operator(
    "outboard.MoveAxis",
    like_numpy(lambda m, x: m.moveaxis(x, (0, 1), (-1, 0)), T(2, 3, 4)),
    Refusal(ob.ShapeError, "cannot move", lambda x: ob.moveaxis(x, (0, 1), 0), T(2, 3)),
)
operator(
    "outboard.SwapAxes",
    like_numpy(lambda m, x: x.mT, T(2, 3, 4)),
    like_numpy(lambda m, x: x.swapaxes(0, 0), T(2)),
)
operator(
    "onnx.Squeeze",
    like_numpy(lambda m, x: x.squeeze(), T(1, 3, 1)),
    like_numpy(lambda m, x: x.squeeze(-1), T(1, 3, 1)),
    Refusal(ob.ShapeError, "cannot squeeze", lambda x: x.squeeze(0), T(2)),
)
operator(
    "onnx.Unsqueeze",
    like_numpy(lambda m, x: m.expand_dims(x, (-1, 0)), T(3)),
    Refusal(ob.ShapeError, "out of range", lambda x: ob.expand_dims(x, 2), T(2)),
)
operator(
    "onnx.Expand",
    Sample(node("Expand"), lambda x, _: x * np.ones((2, 3, 4)), T(3, 1), ints(2, 1, 4)),
    Refusal(ob.ShapeError, "cannot broadcast", node("Expand"), T(3), ints(2)),
)
operator(
    "outboard.BroadcastTo",
    like_numpy(lambda m, x: m.broadcast_to(x, (2, 3, 4)), T(3, 1), dtypes=ALL),
    like_numpy(lambda m: (m.zeros((40, 50)), m.ones(0, np.int8), m.full(2, 7), m.full((), 0.5))),
    Refusal(ob.ShapeError, "cannot broadcast", lambda x: ob.broadcast_to(x, (1,)), T(3)),
    Refusal(ob.ShapeError, "negative", lambda: ob.zeros(-1)),
)
operator(
    "onnx.Concat",
    like_numpy(lambda m, *xs: m.concatenate(xs, -1), T(2, 3), T(2, 0), T(2, 1), dtypes=ALL),
    like_numpy(lambda m, x: m.concatenate([x, x]), T(2, 3)),
    like_numpy(lambda m, *xs: m.stack(xs, 1), T(3), T(3, dtype="i1")),
    Refusal(
        ob.ShapeError,
        r"cannot join float32\[2, 3\]",
        lambda *xs: ob.concatenate(xs),
        T(2, 3),
        T(2, 4),
    ),
    Refusal(ob.InvalidArgumentError, "at least one", lambda: ob.concatenate([])),
)
operator(
    "onnx.Split",
    Sample(node("Split", 3, num_outputs=3), lambda x: np.split(x, [3, 6]), T(7, 2)),
    Sample(node("Split", 2, axis=1), lambda x, _: np.split(x, [0], 1), T(2, 3), ints(0, 3)),
    Refusal(ob.ShapeError, "cannot split", node("Split", 2), T(5), ints(2, 2)),
)
operator(
    "outboard.SplitEvenly",
    like_numpy(lambda m, x: m.split(x, 3, axis=-1), T(2, 6)),
    Refusal(ob.ShapeError, "3 equal parts", lambda x: ob.split(x, 3), T(7)),
)
operator(
    "onnx.Pad",
    like_numpy(lambda m, x: m.pad(x, [(1, 0), (2, 3)], constant_values=1), T(2, 3), dtypes=ALL),
    like_numpy(lambda m, x, fill: m.pad(x, 1, constant_values=fill), T(0, 2), T()),
    *(
        like_numpy(lambda m, x, mode=mode: m.pad(x, (2, 7), mode), T(1, 3))
        for mode in ("edge", "reflect", "wrap")
    ),
    Sample(node("Pad"), lambda x, _: np.pad(x[1:], (0, 2)), T(4), ints(-1, 2)),
    Refusal(ob.ShapeError, "empty axis", lambda x: ob.pad(x, 1, "edge"), T(0)),
    Refusal(ob.ShapeError, "not a list of pairs", lambda x: ob.pad(x, (1, 2, 3)), T(2)),
    Refusal(ob.ShapeError, "twice as many", node("Pad"), T(2), ints(1)),
)
operator(
    "onnx.Gather",
    like_numpy(lambda m, x, i: m.take(x, i, 1), T(2, 3, 4), ints([0, -1], [2, 2]), dtypes=ALL),
    *(
        like_numpy(lambda m, x, i: m.take(x, i), T(20, 20), np.array([0, 127], dtype))
        for dtype in INTEGERS[:-1]
    ),
    like_numpy(lambda m, x: m.take(x, [], 0), T(0, 2)),
    like_numpy(lambda m, x: (m.take(x, -1, 1), m.take(x, [[0]], 0)), T(2, 3)),
    Refusal(ob.IndexOutOfRangeError, "index 3 is out of range", lambda x: ob.take(x, 3), T(3)),
    Refusal(
        ob.IndexOutOfRangeError,
        "index -4 is out of range for an axis of size 3",
        ob.take,
        T(3),
        ints(0, -4),
    ),
    Refusal(
        ob.IndexOutOfRangeError, f"index {2**64 - 1} is out", ob.take, T(3), np.uint64([2**64 - 1])
    ),
    Refusal(ob.IndexOutOfRangeError, "axis of size 0", ob.take, T(0), ints(0)),
    Refusal(ob.DtypeError, "integer index", ob.take, T(3), T(2)),
)
operator(
    "onnx.GatherElements",
    Sample(
        node("GatherElements", axis=1),
        lambda x, i: np.take_along_axis(x[:2], i, 1),
        T(3, 4),
        T(2, 5, low=-4, high=4, dtype=I32),
    ),
    Refusal(ob.ShapeError, "cannot index", node("GatherElements"), T(3, 1), T(3, 2, dtype=I64)),
)
operator(
    "outboard.TakeAlongAxis",
    like_numpy(lambda m, x, i: m.take_along_axis(x, i, 1), T(3, 4, 1), T(1, 5, 2, dtype=I64)),
    Refusal(ob.IndexOutOfRangeError, "index 2", ob.take_along_axis, T(1, 2), ints([2])),
)

MASK = np.array([[True, False, True], [False, False, True]])
operator(
    "outboard.Index",
    like_numpy(lambda m, x: x[1, ::-2, None], T(2, 5, 3), dtypes=ALL),
    like_numpy(lambda m, x: x[..., -1], T(2, 3)),
    like_numpy(lambda m, x: x[5:2], T(3)),
    like_numpy(lambda m, x: x[()], T()),
    like_numpy(lambda m, x: m.split(x, [1, 9], -1), T(2, 3)),
    like_numpy(lambda m, x, i: x[:, i, 1], T(2, 3, 4), ints(0, 0, -1)),
    like_numpy(lambda m, x, i: x[0, :, i], T(2, 3, 4), ints(3, 1)),
    like_numpy(lambda m, x, i, j: x[i, ..., j], T(2, 3, 4), ints([0], [1]), ints(1, 2, 3)),
    Sample(lambda x: x[x > 0], lambda x: x[x > 0], T(200), dtypes=ALL, gradient=False),
    like_numpy(lambda m, x: x[:, MASK], T(4, 2, 3)),
    like_numpy(lambda m, x, mask: x[mask], T(2, 3), np.zeros(2, bool)),
    Refusal(
        ob.IndexOutOfRangeError, "index 3 is out of range for axis 1", lambda x: x[0, 3], T(2, 3)
    ),
    Refusal(
        ob.IndexOutOfRangeError, "index 7 is out of range", lambda x, i: x[i], T(3), ints(1, 7)
    ),
    Refusal(ob.ShapeError, "too many", lambda x: x[0, 0], T(2)),
    Refusal(ob.ShapeError, "does not match", lambda x, mask: x[mask], T(3), T(2, dtype=BOOL)),
    Refusal(ob.InvalidArgumentError, "step cannot be 0", lambda x: x[::0], T(3)),
    Refusal(ob.GraphError, "not a part of an index", node("outboard.Index", key=["1;"]), T(3)),
)
