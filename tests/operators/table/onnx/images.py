import numpy as np

import outboard as ob
from support import references
from support.references import onnx_reference
from support.table import F32, F64, Given, Refusal, Sample, T, node, operator


def like_onnx(name, *inputs, **attributes):
    """These samples are float32 only, as are some of the reference's coordinates and weights."""
    reference = onnx_reference(name, **attributes)
    return Sample(node(name, **attributes), reference, *inputs, dtypes=[F32])


IMAGES = T(2, 2, 5, 6)
SCALES, SIZES = np.float64([1, 1, 1.5, 0.75]), np.array([3, 8])
RESIZE = node("Resize")

operator(
    "onnx.Resize",
    *(
        like_onnx("Resize", IMAGES, None, SCALES, mode=mode, coordinate_transformation_mode=shift)
        for mode, shift in [
            ("nearest", "asymmetric"),
            ("linear", "half_pixel_symmetric"),
            ("cubic", "align_corners"),
        ]
    ),
    *(
        like_onnx("Resize", IMAGES, None, None, SIZES, axes=[-1, 2], **attributes)
        for attributes in [
            {"nearest_mode": "ceil", "keep_aspect_ratio_policy": "not_larger"},
            {"nearest_mode": "round_prefer_ceil", "keep_aspect_ratio_policy": "not_smaller"},
            {"mode": "linear", "antialias": 1},
            {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
        ]
    ),
    like_onnx(
        "Resize",
        T(5, 6),
        np.float64([0.25, -0.125, 0.75, 1.25]),
        None,
        SIZES,
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=7.0,
    ),
    Sample(
        node("Resize", mode="linear", coordinate_transformation_mode="pytorch_half_pixel"),
        lambda *_: np.uint8([[0, 64, 191, 255]]),
        np.uint8([[0, 255], [9, 9]]),
        np.float32([]),
        np.float32([]),
        np.array([1, 4]),
    ),
    Sample(node("Resize", mode="cubic"), lambda *_: np.zeros(0), T(3), None, np.float32([0.1])),
    Refusal(ob.GraphError, "either scales or sizes", RESIZE, IMAGES),
    Refusal(ob.ShapeError, "the sizes must have", RESIZE, IMAGES, None, None, SIZES),
    Refusal(ob.ShapeError, "cannot resize axis 0", RESIZE, T(0, 2), None, None, SIZES),
    Refusal(ob.InvalidArgumentError, "scale of nan", RESIZE, T(2), None, np.float32([np.nan])),
    Refusal(
        ob.InvalidArgumentError, "antialias", node("Resize", antialias=1), IMAGES, None, SCALES
    ),
)
operator(
    "onnx.Resize@10",
    Sample(node("Resize@10"), lambda x, _: x[[0, 2]], T(4), np.float32([0.6])),
)
operator(
    "onnx.Upsample",
    Sample(
        node("Upsample", mode="linear"),
        lambda x, _: np.interp(np.arange(6) / 2, np.arange(3), x),
        T(3),
        np.float32([2]),
    ),
)
operator(
    "onnx.Upsample@8",
    Sample(node("Upsample@8", scales=[1.0, 3.0]), lambda x: x.repeat(3, 1), T(2, 2)),
)

operator(
    "onnx.GridSample",
    *(
        like_onnx(
            "GridSample", IMAGES, T(2, 3, 2, 2), mode=mode, padding_mode=pad, align_corners=align
        )
        for mode, pad, align in [
            ("linear", "border", 0),
            ("linear", "reflection", 0),
            ("cubic", "reflection", 1),
            ("nearest", "zeros", 1),
        ]
    ),
    like_onnx("GridSample", T(1, 2, 3, 2, 3), T(1, 2, 2, 2, 3, low=-1.2, high=1.2)),
    Sample(
        node("GridSample"),
        lambda *_: np.zeros((1, 1, 3)),
        T(1, 1, 4),
        Given([[[1e30], [-np.inf], [np.inf]]]),
        gradient=False,
    ),
    Refusal(ob.ShapeError, "not a grid of 2", node("GridSample"), IMAGES, T(2, 3, 3, 3)),
)


def affine_grid(theta, axes):
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(list(map(len, axes)))], -1)
    return np.einsum("nij,...j->n...i", theta, points)


operator(
    "onnx.AffineGrid",
    Sample(
        node("AffineGrid"),
        lambda theta, _: affine_grid(theta, [[-0.5, 0.5], [-2 / 3, 0, 2 / 3]]),
        T(2, 2, 3),
        np.array([2, 7, 2, 3]),
    ),
    Sample(
        node("AffineGrid", align_corners=1),
        lambda theta, _: affine_grid(theta, [[-1], [-1, 1], [-1, 0, 1]]),
        T(1, 3, 4),
        np.array([1, 1, 1, 2, 3]),
    ),
    Refusal(ob.ShapeError, "theta must", node("AffineGrid"), T(1, 3, 4), np.array([1, 1, 2, 2])),
)

ROIS = np.float64([[1, 0.5, 1, 5, 3.5], [0, -2, 3, 2, 7], [1, 4, 4, 4.5, 4.25]])
BOXES, OWNERS = ROIS[:, 1:], ROIS[:, 0].astype(int)
BINS = {"output_height": 2, "output_width": 3}
operator(
    "onnx.RoiAlign",
    Sample(
        node("RoiAlign", **BINS),
        lambda x, *_: references.roi_align(x, ROIS, (2, 3), half_pixel=True),
        IMAGES,
        BOXES,
        OWNERS,
    ),
    like_onnx("RoiAlign", IMAGES, BOXES, OWNERS, mode="max", **BINS),
    like_onnx("RoiAlign", IMAGES, BOXES, OWNERS, mode="max", sampling_ratio=2),
    Refusal(ob.ShapeError, "an image for each box", node("RoiAlign"), IMAGES, BOXES, OWNERS[1:]),
)
operator(
    "onnx.RoiAlign@15",
    Sample(
        node("RoiAlign@15", sampling_ratio=2, **BINS),
        lambda x, *_: references.roi_align(x, ROIS, (2, 3), samples=2),
        IMAGES,
        BOXES,
        OWNERS,
    ),
)
operator(
    "onnx.MaxRoiPool",
    Sample(
        node("MaxRoiPool", pooled_shape=[1, 2], spatial_scale=0.5),
        lambda x, _: np.array(
            [
                [x[1, :, 1:4, 0:3].max((1, 2)), x[1, :, 1:4, 2:5].max((1, 2))],
                [x[0, :, 4, 5], np.zeros(2, F64)],
            ]
        ).mT[:, :, None],
        IMAGES,
        np.float32([[1, 0, 1, 8, 6], [0, 10, 8, 12, 20]]),
    ),
    Refusal(
        ob.InvalidArgumentError, "2 numbers", node("MaxRoiPool", pooled_shape=[1]), IMAGES, ROIS
    ),
)
