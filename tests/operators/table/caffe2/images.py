import numpy as np
import scipy.ndimage

import outboard as ob
from support import references
from support.table import FLOATS, Refusal, Sample, T, node, operator

IMAGES = T(2, 2, 5, 6)

operator(
    "caffe2.ResizeNearest",
    Sample(
        node("caffe2.ResizeNearest", height_scale=2.0, width_scale=0.5, order="NHWC"),
        lambda x: x.repeat(2, 1)[:, :, :4:2],
        IMAGES,
    ),
    Sample(
        node("caffe2.ResizeNearest"),
        lambda x, _: x[:, :, np.arange(7) * 10 // 7][..., np.arange(6) * 10 // 6],
        T(1, 1, 10, 10),
        np.float32([0.7, 0.6]),
    ),
    Refusal(
        ob.InvalidArgumentError, "scale of 0", node("caffe2.ResizeNearest", width_scale=0), IMAGES
    ),
    Refusal(ob.ShapeError, "needs 2 scales", node("caffe2.ResizeNearest"), IMAGES, T(4)),
)
operator(
    "caffe2.UpsampleBilinear",
    Sample(
        node("caffe2.UpsampleBilinear", height_scale=2.0, width_scale=1.5),
        lambda x: scipy.ndimage.zoom(x, (1, 1, 2, 1.5), order=1, mode="nearest"),
        IMAGES,
        dtypes=FLOATS,
    ),
    Refusal(ob.ShapeError, "rank 4", node("caffe2.UpsampleBilinear"), T(2, 3)),
)

ROIS = np.float64([[1, 0.5, 1, 11, 7.5], [0, -5, 3, 2, 14], [1, 4, 4, 4.5, 4.25]])
ALIGN = node("caffe2.RoIAlign")
operator(
    "caffe2.RoIAlign",
    Sample(
        node("caffe2.RoIAlign", pooled_h=2, pooled_w=3, spatial_scale=0.5),
        lambda x, rois: references.roi_align(x, rois, (2, 3), scale=0.5),
        IMAGES,
        ROIS,
    ),
    Sample(
        node("caffe2.RoIAlign", sampling_ratio=2, aligned=1, order="NHWC"),
        lambda x, _: references.roi_align(
            x.transpose(0, 3, 1, 2), [[0, 0.5, 0.25, 3, 1]], (1, 1), samples=2, half_pixel=True
        ).transpose(0, 2, 3, 1),
        IMAGES,
        np.float64([[0.5, 0.25, 3, 1]]),
    ),
    Sample(ALIGN, lambda *_: np.zeros((0, 2, 1, 1)), IMAGES, ROIS[:0]),
    Refusal(ob.IndexOutOfRangeError, "batch index 1", ALIGN, T(1, 2, 5, 6), ROIS),
    Refusal(ob.ShapeError, "each region", ALIGN, IMAGES, T(2, 3)),
    Refusal(ob.InvalidArgumentError, "positive", node("caffe2.RoIAlign", pooled_h=0), IMAGES, ROIS),
)
