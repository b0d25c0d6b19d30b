import numpy as np

import outboard as ob
from support import references
from support.table import FLOATS, Refusal, Sample, T, node, operator

VECTORS = (T(3), T(3), T(3), T(3, low=0.5))


def trained(x, scale, bias, mean, variance):
    """The reference has the channels last, and a momentum of 0.75."""
    rows = x.reshape(-1, x.shape[-1])
    return (
        references.standardize(rows, 0).reshape(x.shape) * scale + bias,
        0.75 * mean + 0.25 * rows.mean(0),
        0.75 * variance + 0.25 * rows.var(0, ddof=1),
        rows.mean(0),
        1 / np.sqrt(rows.var(0) + 1e-5),
    )


def first_of_two_batches(both, *vectors):
    train = node("caffe2.SpatialBN", 5, momentum=0.75, num_batches=2)
    return train(both[0], *vectors, both.sum((0, 1)), (both * both).sum((0, 1)))


operator(
    "caffe2.SpatialBN",
    Sample(
        node("caffe2.SpatialBN", is_test=1, epsilon=0.5),
        lambda x, w, b, mean, var: ((x.mT - mean) / np.sqrt(var + 0.5) * w + b).mT,
        T(2, 3, 4),
        *VECTORS,
    ),
    Sample(
        node("caffe2.SpatialBN", 5, momentum=0.75, order="NHWC"), trained, T(2, 2, 4, 3), *VECTORS
    ),
    Sample(
        first_of_two_batches,
        lambda *xs: (trained(*xs)[0][0], *trained(*xs)[1:]),
        T(2, 4, 3),
        *VECTORS,
    ),
    Sample(
        node("caffe2.SpatialBN", 3),
        lambda x, w, b, mean, var: (x, mean, var),
        T(0, 3, 2),
        *VECTORS,
    ),
    Refusal(ob.ShapeError, "each channel", node("caffe2.SpatialBN"), T(2, 4), *VECTORS),
    Refusal(ob.GraphError, "sums", node("caffe2.SpatialBN", num_batches=2), T(2, 3), *VECTORS),
)


def group_norm(x, scale, bias, groups):
    grouped = x.reshape(len(x), groups, -1)
    y = references.group_norm(x, scale, bias, groups)
    return y, grouped.mean(2), 1 / np.sqrt(grouped.var(2) + 1e-5)


operator(
    "caffe2.GroupNorm",
    Sample(
        node("caffe2.GroupNorm", 3, group=2), lambda *xs: group_norm(*xs, 2), T(2, 4, 3), T(4), T(4)
    ),
    Refusal(ob.ShapeError, "into 32 groups", node("caffe2.GroupNorm"), T(2, 3, 2), T(3), T(3)),
)
operator(
    "caffe2.InstanceNorm",
    Sample(node("caffe2.InstanceNorm", 3), lambda *xs: group_norm(*xs, 3), T(2, 3, 4), T(3), T(3)),
    Sample(
        node("caffe2.InstanceNorm", order="NHWC"),
        lambda x, w, b: references.standardize(x, (1, 2)) * w + b,
        T(2, 2, 4, 3),
        T(3),
        T(3),
    ),
    Refusal(ob.ShapeError, "a channel axis", node("caffe2.InstanceNorm"), T(3), T(3), T(3)),
)

AFFINE_LAYER_NORM = node("caffe2.LayerNorm", axis=-1, elementwise_affine=1)
operator(
    "caffe2.LayerNorm",
    Sample(
        node("caffe2.LayerNorm", 3),
        lambda x: (
            references.standardize(x, (1, 2)),
            x.mean((1, 2))[:, None],
            np.sqrt(x.var((1, 2)) + 1e-5)[:, None],
        ),
        T(2, 3, 4),
    ),
    Sample(
        AFFINE_LAYER_NORM,
        lambda x, w, b: references.standardize(x, -1) * w + b,
        T(2, 3, 4),
        T(4),
        T(4),
    ),
    Refusal(ob.GraphError, "needs the inputs scale and bias", AFFINE_LAYER_NORM, T(2, 3)),
    Refusal(ob.ShapeError, "each have 3 elements", AFFINE_LAYER_NORM, T(2, 3), T(3), T(2)),
)


def lrn(x):
    scale = 2 + 0.5 * references.local_mean_square(x.swapaxes(1, 3), 3).swapaxes(1, 3)
    return x / scale**0.75, scale


operator(
    "caffe2.LRN",
    Sample(
        node("caffe2.LRN", 2, size=3, alpha=0.5, beta=0.75, bias=2.0, order="NHWC"),
        lrn,
        T(2, 2, 3, 4),
    ),
    Sample(node("caffe2.LRN", size=3), lambda x: x, T(1, 2, 2, 2)),
    Refusal(
        ob.InvalidArgumentError, "odd", node("caffe2.LRN", size=2, alpha=1, beta=1), T(1, 2, 2, 2)
    ),
)


def frozen_gradients(x, scale, bias):
    return ob.grad(node("caffe2.AffineChannel")(x, scale, bias).sum(), [x, scale])


operator(
    "caffe2.AffineChannel",
    Sample(
        node("caffe2.AffineChannel", order="NHWC", is_learnable=1),
        lambda x, w, b: x * w + b,
        T(2, 4, 3),
        T(3),
        T(3),
        dtypes=FLOATS,
    ),
    Sample(
        frozen_gradients,
        lambda x, w, b: (np.broadcast_to(w, x.shape), np.zeros(3)),
        T(2, 3),
        T(3),
        T(3),
        gradient=False,
    ),
)
