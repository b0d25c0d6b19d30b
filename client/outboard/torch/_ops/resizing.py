"""Reading images between their pixels: `interpolate` and `grid_sample`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import Tensor, aten, gradients, lowers, node, tensor, widened


def _steps(x: Tensor, sizes: list[int], scales: Any) -> list[tuple[int, int, float]]:
    """Return each axis that changes, with its new extent and the distance between its samples."""
    axes = zip(range(2, x.ndim), sizes, [*scales, None, None, None], strict=False)
    return [
        (axis, new, 1 / scale if scale else x.shape[axis] / new)
        for axis, new, scale in axes
        if new != x.shape[axis]
    ]


def _positions(x: Tensor, count: int, shift: float, step: float) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return (torch.arange(count, dtype=dtype, device=x.device) + shift) * step


def pick_nearest(shift: float, x: Tensor, sizes: list[int], *scales: float | None) -> Tensor:
    y = x.clone()
    for axis, new, step in _steps(x, sizes, scales):
        y = y.index_select(axis, _positions(x, new, shift, step).long().clamp(max=x.size(axis) - 1))
    return y


def interpolate(
    mode: str, smooths: bool, x: Tensor, sizes: list[int], align_corners: bool, *scales: Any
) -> Tensor:
    y = x.to(widened(x.dtype), copy=True)
    for axis, new, step in _steps(x, sizes, scales):
        if align_corners:
            step = (x.shape[axis] - 1) / (new - 1) if new > 1 else 0.0
        shift = 0.0 if align_corners and not smooths else 0.5
        inputs = y, _positions(x, new, shift, step) - shift, max(1.0, step) if smooths else None
        settings = {"axis": axis, "mode": mode, "cubic_coeff_a": -0.5 if smooths else -0.75}
        shape = *y.shape[:axis], new, *y.shape[axis + 1 :]
        y = tensor(node("outboard.Resample", *inputs, **settings), y, shape=shape)
    return y.to(x.dtype)


def resize_backward(
    resize: Callable[..., Tensor], seed: Tensor, sizes: list[int], shape: list[int], *rest: Any
) -> Value:
    # Resizing is linear, so its gradient is the same for any input.
    return gradients(lambda x: resize(x, sizes, *rest), [seed.new_zeros(shape)], seed)[0]


def _register(name: str, method: Callable[..., Tensor], *settings: Any) -> None:
    resize = lowers(getattr(aten, name).default)(functools.partial(method, *settings))
    lowers(getattr(aten, f"{name}_backward"))(functools.partial(resize_backward, resize))


for _rank, _prefix in enumerate(["", "bi", "tri"], 1):
    _register(f"upsample_nearest{_rank}d", pick_nearest, 0.0)
    _register(f"_upsample_nearest_exact{_rank}d", pick_nearest, 0.5)
    _register(f"upsample_{_prefix}linear{_rank}d", interpolate, "linear", False)
_register("upsample_bicubic2d", interpolate, "cubic", False)
_register("_upsample_bilinear2d_aa", interpolate, "linear", True)
_register("_upsample_bicubic2d_aa", interpolate, "cubic", True)


_OUTSIDE = 1e4
# For each kind of padding, this has where PyTorch reads a coordinate of NaN, inf and -inf.
_PADDINGS: dict[str, list[float]] = {
    "zeros": [_OUTSIDE] * 3,
    "border": [-1, _OUTSIDE, -1],
    "reflection": [-1] * 3,
}


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d)
def sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    method, outside = ("linear", "nearest", "cubic")[mode], list(_PADDINGS)[padding]
    settings = {"mode": method, "padding_mode": outside, "align_corners": align_corners}
    sampled = node("onnx.GridSample", x, grid.nan_to_num(*_PADDINGS[outside]), **settings)
    y = tensor(sampled, x, shape=(*x.shape[:2], *grid.shape[1:-1]))
    if method == "cubic" or (method, outside) == ("linear", "zeros"):
        # PyTorch works out these weights before it has moved the coordinate.
        return y.where(grid.isfinite().all(-1).unsqueeze(1), math.nan)
    return y


@lowers(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def sample_backward(seed: Tensor, x: Tensor, grid: Tensor, *rest: Any) -> list[Value]:
    return gradients(lambda x, grid: sample(x, grid, *rest[:-1]), [x, grid], seed)
