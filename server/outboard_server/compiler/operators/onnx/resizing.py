"""Resizing, in all the forms that ONNX has had."""

from typing import Literal, TypeAlias

from outboard_kernels.dtypes import FLOAT64
from outboard_protocol.errors import GraphError, InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import interpolation
from outboard_server.compiler.maths.resizing import Alignment, Resizing, Rounding
from outboard_server.compiler.operators.arguments import read_ints, read_scales, require_shape
from outboard_server.compiler.operators.registry import Floats, Ints, operator
from outboard_server.compiler.primitives import Value

AspectPolicy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]
OldMode: TypeAlias = Literal["nearest", "linear", "bilinear"]


@operator("onnx", "Resize")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: bool = False,
    axes: Ints = (),
    coordinate_transformation_mode: Alignment | Literal["tf_crop_and_resize"] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: AspectPolicy = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    """Resamples the axes, one after another, by `scales` or to `sizes`."""
    if antialias and mode == "nearest":
        raise InvalidArgumentError("antialias needs the mode 'linear' or 'cubic'")
    resizings = _resizings(x, p.axes_of(x, axes or None), scales, sizes, keep_aspect_ratio_policy)
    kernel = interpolation.cubic(cubic_coeff_a) if mode == "cubic" else interpolation.LINEAR
    y, inside = x, []
    for number, resizing in enumerate(resizings):
        if coordinate_transformation_mode == "tf_crop_and_resize":
            position = resizing.positions_between(*_crop(roi, number, len(resizings)))
            within = (position >= 0) & (position <= resizing.old - 1)
            inside.append(within.reshape(resizing.new, *[1] * (x.ndim - resizing.axis - 1)))
        elif resizing.new == resizing.old and resizing.scale == 1:
            continue
        else:
            position = resizing.positions(coordinate_transformation_mode)
        if mode == "nearest" or resizing.new == 0:
            y = interpolation.pick_along(y, resizing.axis, resizing.nearest(position, nearest_mode))
        else:
            stretch = max(1, 1 / resizing.scale) if antialias else 1
            y = interpolation.filter_along(
                y, resizing.axis, position, kernel, stretch=stretch, exclude_outside=exclude_outside
            )
    y = interpolation.rounded_like(y, x)
    for within in inside:
        y = p.where(within, y, p.constant(extrapolation_value).astype(y.dtype))
    return y


def _resizings(
    x: Value, axes: Ints, scales: Value | None, sizes: Value | None, policy: AspectPolicy
) -> list[Resizing]:
    # Opset 11 can leave out the scales only by passing an empty tensor.
    scales, sizes = (
        None if given is None or not given.size else given for given in (scales, sizes)
    )
    if scales is not None and sizes is None:
        factors = read_scales(scales, len(axes))
        return [Resizing.by(x, axis, factor) for axis, factor in zip(axes, factors, strict=True)]
    if sizes is None or scales is not None:
        raise GraphError("needs either scales or sizes, and not both")
    require_shape(sizes, (len(axes),), "the sizes")
    extents = read_ints(sizes, "the sizes")
    resizings = [Resizing.to(x, axis, new) for axis, new in zip(axes, extents, strict=True)]
    if policy == "stretch":
        return resizings
    if 0 in extents:
        raise ShapeError(f"cannot keep the aspect ratio of {x} with sizes of {list(extents)}")
    scale = (min if policy == "not_larger" else max)(each.scale for each in resizings)
    return [each._replace(new=int(each.old * scale + 0.5), scale=scale) for each in resizings]


def _crop(roi: Value | None, number: int, count: int) -> list[Value]:
    """Return where the region starts and ends along one of the resized axes."""
    if roi is None:
        raise GraphError("tf_crop_and_resize needs the input roi")
    require_shape(roi, (2 * count,), "the roi")
    return p.split(p.slice_along(roi.astype(FLOAT64), 0, number, None, count), [1, 1], 0)


@operator("onnx", "Resize@10", "Upsample")
def resize_10(x: Value, scales: Value, *, mode: OldMode = "nearest") -> Value:
    """Reads element i at i / scale. The nearest is the one below, or above if the axis shrinks."""
    y = x
    for axis, scale in enumerate(read_scales(scales, x.ndim)):
        if scale == 1:
            continue
        resizing = Resizing.by(x, axis, scale)
        position = resizing.positions("asymmetric")
        if mode == "nearest":
            whole = resizing.nearest(position, "floor" if scale > 1 else "ceil")
            y = interpolation.pick_along(y, axis, whole)
        else:
            y = interpolation.filter_along(y, axis, position, interpolation.LINEAR)
    return interpolation.rounded_like(y, x)


@operator("onnx", "Upsample@8")
def upsample_8(x: Value, *, scales: Floats, mode: OldMode = "nearest") -> Value:
    """Upsample, with the scales as an attribute."""
    return resize_10(x, p.constant(scales, FLOAT64), mode=mode)
