"""Reading images between their pixels: `interpolate` and `grid_sample`."""

import functools
from typing import Any

import torch

from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import Tensor, aten, gradients, lowers, node

_NEAREST = {"mode": "nearest", "nearest_mode": "floor"}
_SMOOTHED = {"antialias": True, "exclude_outside": True, "cubic_coeff_a": -0.5}
_RESIZINGS: dict[str, dict[str, Any]] = {
    **{
        f"upsample_nearest{rank}d": _NEAREST | {"coordinate_transformation_mode": "asymmetric"}
        for rank in (1, 2, 3)
    },
    **{
        f"_upsample_nearest_exact{rank}d": _NEAREST
        | {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
        for rank in (1, 2, 3)
    },
    "upsample_linear1d": {"mode": "linear"},
    "upsample_bilinear2d": {"mode": "linear"},
    "upsample_trilinear3d": {"mode": "linear"},
    "upsample_bicubic2d": {"mode": "cubic"},
    "_upsample_bilinear2d_aa": _SMOOTHED | {"mode": "linear"},
    "_upsample_bicubic2d_aa": _SMOOTHED | {"mode": "cubic"},
}


def resize(settings: dict[str, Any], x: Tensor, sizes: list[int], *rest: Any) -> Value:
    """`rest` has `align_corners`, unless the mode is nearest, and then any scales."""
    aligns_corners, *scales = (False, *rest) if settings["mode"] == "nearest" else rest
    if aligns_corners:
        settings, scales = settings | {"coordinate_transformation_mode": "align_corners"}, []
    y: Any = x
    for axis, (old, new) in enumerate(zip(x.shape[2:], sizes, strict=True), 2):
        scale = scales[axis - 2] if axis - 2 < len(scales) else None
        if not scale or new in (old, old * scale):
            y = node("onnx.Resize", y, None, None, torch.Size([new]), axes=[axis], **settings)
        else:  # The scale that places the samples is not the ratio of the extents.
            factor = node("onnx.Unsqueeze", scale, [0])
            y = node("onnx.Resize", y, None, factor, axes=[axis], **settings)
            y = node("outboard.DynamicSlice", y, 0, torch.Size([new]), axis=axis)
    return y


def resize_backward(
    settings: dict[str, Any], seed: Tensor, sizes: list[int], shape: list[int], *rest: Any
) -> Value:
    # Resizing is linear, so its gradient is the same for any input.
    return gradients(lambda x: resize(settings, x, sizes, *rest), [seed.new_zeros(shape)], seed)[0]


for _name, _settings in _RESIZINGS.items():
    lowers(getattr(aten, _name).default)(functools.partial(resize, _settings))
    lowers(getattr(aten, f"{_name}_backward"))(functools.partial(resize_backward, _settings))


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d)
def sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Value:
    return node(
        "onnx.GridSample",
        x,
        grid,
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=align_corners,
    )


@lowers(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def sample_backward(seed: Tensor, x: Tensor, grid: Tensor, *rest: Any) -> list[Value]:
    return gradients(lambda x, grid: sample(x, grid, *rest[:-1]), [x, grid], seed)
