"""Reading images at computed positions: grids and regions of interest."""

from typing import Literal, TypeAlias

from outboard_kernels.dtypes import INT64
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import interpolation, reductions, regions
from outboard_server.compiler.maths.interpolation import Tap
from outboard_server.compiler.operators.arguments import read_ints, require_shape
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Value

PaddingMode: TypeAlias = Literal["zeros", "border", "reflection"]

_FILTERS = {
    **dict.fromkeys(("linear", "bilinear"), interpolation.LINEAR),
    **dict.fromkeys(("cubic", "bicubic"), interpolation.cubic(-0.75)),
}


@operator("onnx", "GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: bool = False,
    mode: Literal["nearest", "linear", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: PaddingMode = "zeros",
) -> Value:
    """Samples `x` at (batch, *positions, axes): coordinates from -1 to 1, the last axis first."""
    rank = p.spatial_rank(x)
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        raise ShapeError(f"{grid} is not a grid of {rank} coordinates for each image of {x}")
    taps = []
    coordinates = p.split(p.widened(grid), [1] * rank, -1)[::-1]
    for extent, coordinate in zip(x.shape[2:], coordinates, strict=True):
        share = (p.squeeze(coordinate, -1) + 1) / 2
        position = share * (extent - 1) if align_corners else share * extent - 0.5
        if mode == "nearest":
            around = [Tap(p.rint(position).astype(INT64), p.full((), 1, position.dtype))]
        else:
            around = interpolation.taps_around(position, _FILTERS[mode])
        taps.append([_padded(tap, extent, padding_mode, align_corners) for tap in around])
    y = interpolation.interpolate(x, reductions.positions_along(position, 0), taps)
    return interpolation.rounded_like(p.moveaxis(y, -1, 1), x)


def _padded(tap: Tap, extent: int, mode: PaddingMode, align_corners: bool) -> Tap:
    if mode == "zeros":
        return tap.only_within(extent)
    if mode == "border":
        return tap
    # The mirrors stand on the centres of the end elements, or else on their outer edges.
    period = max(1, 2 * (extent - align_corners))
    phase = tap.element % period
    return tap._replace(element=p.minimum(phase, period - phase - (0 if align_corners else 1)))


@operator("onnx", "AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: bool = False) -> Value:
    """The grid with which GridSample applies affine maps, for images of shape `size`."""
    shape = read_ints(size, "the size")
    if len(shape) not in (4, 5):
        raise ShapeError(
            f"the size must be (batch, channels) and 2 or 3 extents, not {list(shape)}"
        )
    batch, _, *space = shape
    rank = len(space)
    require_shape(theta, (batch, rank, rank + 1), "theta")
    matrix = p.widened(theta).reshape(batch, *[1] * rank, rank, rank + 1)
    *columns, grid = (p.squeeze(column, -1) for column in p.split(matrix, [1] * (rank + 1), -1))
    for axis, (extent, column) in enumerate(zip(space, reversed(columns), strict=True)):
        steps = 2 * p.iota(extent, matrix.dtype)
        coordinate = steps / max(1, extent - 1) if align_corners else (steps + 1) / extent
        grid = grid + (coordinate - 1).reshape(extent, *[1] * (rank - axis)) * column
    return grid.astype(p.floating(theta).dtype)


@operator("onnx", "RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """Pools bilinear samples in each bin of each (left, top, right, bottom)."""
    bins, shifts = (output_height, output_width), coordinate_transformation_mode == "half_pixel"
    return regions.align(
        x, rois, batch_indices, bins, spatial_scale, sampling_ratio, mode, half_pixel=shifts
    )


@operator("onnx", "RoiAlign@15")
def roi_align_15(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """RoiAlign, without the shift by half a pixel."""
    bins = output_height, output_width
    return regions.align(x, rois, batch_indices, bins, spatial_scale, sampling_ratio, mode)


@operator("onnx", "MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    """The maximum in each bin of each (image, left, top, right, bottom)."""
    if len(pooled_shape) != 2:
        raise InvalidArgumentError(f"pooled_shape must be 2 numbers, not {list(pooled_shape)}")
    height, width = pooled_shape
    return regions.max_pool(x, *regions.split_images(rois), (height, width), spatial_scale)
