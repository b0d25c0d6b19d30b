"""Resizing images, and pooling regions of them."""

from outboard_kernels.dtypes import INT64
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import interpolation, regions
from outboard_server.compiler.maths.resizing import Resizing
from outboard_server.compiler.operators.arguments import read_scales, require_rank
from outboard_server.compiler.operators.caffe2.windows import Order, channels_first, in_order
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


def _resizings(
    x: Value, scales: Value | None, height_scale: float, width_scale: float, order: Order
) -> list[Resizing]:
    require_rank(x, 4)
    factors = [height_scale, width_scale] if scales is None else read_scales(scales, 2)
    height_axis = 2 if order == "NCHW" else 1
    return [Resizing.by(x, axis, factor) for axis, factor in enumerate(factors, height_axis)]


@operator("caffe2", "ResizeNearest")
def resize_nearest(
    x: Value,
    scales: Value | None = None,
    *,
    height_scale: float = 1.0,
    width_scale: float = 1.0,
    order: Order = "NCHW",
) -> Value:
    """Repeats or skips rows and columns. The input `scales` overrides both arguments."""
    for resizing in _resizings(x, scales, height_scale, width_scale, order):
        position = resizing.nearest(resizing.positions("asymmetric"), "floor")
        x = interpolation.pick_along(x, resizing.axis, position)
    return x


@operator("caffe2", "UpsampleBilinear")
def upsample_bilinear(
    x: Value,
    scales: Value | None = None,
    *,
    height_scale: float = 1.0,
    width_scale: float = 1.0,
    order: Order = "NCHW",
) -> Value:
    """Interpolates with the corners aligned. The input `scales` overrides both arguments."""
    y = x
    for resizing in _resizings(x, scales, height_scale, width_scale, order):
        position = resizing.positions("align_corners")
        y = interpolation.filter_along(y, resizing.axis, position, interpolation.LINEAR)
    return interpolation.rounded_like(y, x)


@operator("caffe2", "RoIAlign")
def roi_align(
    x: Value,
    rois: Value,
    *,
    pooled_h: int = 1,
    pooled_w: int = 1,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    order: Order = "NCHW",
) -> Value:
    """Averages bilinear samples in each bin of each (image, left, top, right, bottom).

    Regions that have only the four sides are in the first image.
    """
    if rois.size == 0:
        rois = rois.reshape(0, 4)
    if rois.shape[1:] == (4,):
        boxes, images = rois, p.full(rois.shape[:1], 0, INT64)
    else:
        boxes, images = regions.split_images(rois)
    x, bins = channels_first(x, order), (pooled_h, pooled_w)
    y = regions.align(x, boxes, images, bins, spatial_scale, sampling_ratio, half_pixel=aligned)
    return in_order(y, order)
