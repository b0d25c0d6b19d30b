"""Pooling over the last two or three axes. PyTorch pools one axis as two."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from outboard.torch._lazy.values import Value
from outboard.torch._ops.convolution import per_axis
from outboard.torch._ops.lowering import (
    Tensor,
    aten,
    expects,
    gradients,
    lowers,
    node,
    nodes,
    widened,
)


def _for_ranks(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a lowering, which takes the rank first, for a name such as "avg_pool{}d"."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        for rank in (2, 3):
            lowers(getattr(aten, name.format(rank)))(functools.partial(function, rank))
        return function

    return register


def _slide(
    operator: str,
    count: int,
    rank: int,
    x: Tensor,
    size: list[int],
    stride: list[int],
    padding: list[int],
    **settings: Any,
) -> list[Value]:
    """Apply one of the server's pooling operators, to a batch or to one example."""
    settings["kernel_shape"] = per_axis(size, rank)
    settings["strides"] = per_axis(stride or size, rank)
    settings["pads"] = per_axis(padding, rank) * 2
    if x.ndim == rank + 2:
        return nodes(operator, count, x, **settings)
    return [node("onnx.Squeeze", y, [0]) for y in nodes(operator, count, x[None], **settings)]


@_for_ranks("max_pool{}d_with_indices")
def max_pool(
    rank: int,
    x: Tensor,
    size: list[int],
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> tuple[Value, Value]:
    settings = {"dilations": per_axis(dilation, rank), "ceil_mode": ceil_mode}
    y, indices = _slide("onnx.MaxPool", 2, rank, x, size, stride, padding, **settings)
    # The server counts through all of `x`, and PyTorch through each channel.
    return y, node("onnx.Mod", indices, math.prod(x.shape[-rank:]))


@_for_ranks("max_pool{}d_with_indices_backward")
def max_pool_backward(rank: int, seed: Tensor, x: Tensor, *rest: Any) -> Value:
    """This leaves the indices unused, so the server need not find them."""
    return gradients(lambda x: max_pool(rank, x, *rest[:-1])[0], [x], seed)[0]


@_for_ranks("avg_pool{}d")
def average_pool(
    rank: int,
    x: Tensor,
    size: list[int],
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Value:
    def average(x: Tensor, counts_padding: bool) -> Value:
        settings = {"ceil_mode": ceil_mode, "count_include_pad": counts_padding}
        return _slide("onnx.AveragePool", 1, rank, x, size, stride, padding, **settings)[0]

    if divisor is None:
        return node("onnx.Cast", average(x, count_include_pad), to=x.dtype)
    # Only a window that hangs over the padded end covers less than its size.
    counts = x.new_ones((), dtype=widened(x.dtype))
    settings = (per_axis(setting, rank) for setting in (size, stride or size, padding))
    for extent, width, step, margin in zip(x.shape[-rank:], *settings, strict=True):
        room = extent + 2 * margin
        count = (room - width + (step - 1 if ceil_mode else 0)) // step + 1
        count -= (count - 1) * step >= extent + margin
        starts = torch.arange(count, device=x.device) * step
        counts = counts[..., None] * (room - starts).clamp(max=width)
    y = node("onnx.Mul", average(x.to(counts.dtype), True), counts / divisor)
    return node("onnx.Cast", y, to=x.dtype)


@_for_ranks("avg_pool{}d_backward")
def average_pool_backward(rank: int, seed: Tensor, x: Tensor, *settings: Any) -> Value:
    return gradients(lambda x: average_pool(rank, x, *settings), [x], seed)[0]


def _bins(extent: int, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Cut an axis into bins. Return their positions, in rows of one width, and their last ones."""
    bounds = torch.arange(count + 1, device=device)[:, None] * extent
    width = max(
        (-(-(k + 1) * extent // count) - k * extent // count for k in range(count)), default=1
    )
    return bounds[:-1] // count + torch.arange(width, device=device), (bounds[1:] - 1) // count


@_for_ranks("_adaptive_avg_pool{}d")
def adaptive_average_pool(rank: int, x: Tensor, counts: list[int]) -> Tensor:
    y = x.to(widened(x.dtype))
    for axis, count in enumerate(per_axis(counts, rank), x.ndim - rank):
        if count and x.shape[axis] % count == 0:
            y = y.unflatten(axis, (count, x.shape[axis] // count)).mean(axis + 1)
            continue
        positions, last = _bins(x.shape[axis], count, x.device)
        taps = y.index_select(axis, positions.minimum(last).flatten())
        within = (positions <= last).view(*positions.shape, *[1] * (x.ndim - axis - 1))
        y = taps.unflatten(axis, positions.shape).where(within, 0).sum(axis + 1) / within.sum(1)
    return y.to(x.dtype)


@_for_ranks("_adaptive_avg_pool{}d_backward")
def adaptive_average_pool_backward(rank: int, seed: Tensor, x: Tensor) -> Value:
    counts = list(seed.shape[-rank:])
    return gradients(lambda x: adaptive_average_pool(rank, x, counts), [x], seed)[0]


def _max_at(x: Tensor, windows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return maxima and their indices. Each axis has the positions (..., windows, width)."""
    rank, indices = len(windows), x.new_zeros((), dtype=torch.int64)
    for axis, positions in enumerate(windows):
        *channels, count, width = positions.shape
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = count, width
        indices = indices * x.shape[axis - rank] + positions.view(*channels, *shape)
    indices = indices.flatten(-rank).expand(*expects()[0].shape, -1)
    taps = x.flatten(-rank).gather(-1, indices.flatten(-rank - 1)).view(indices.shape)
    y, chosen = taps.max(-1, keepdim=True)
    return y.squeeze(-1), indices.gather(-1, chosen).squeeze(-1)


@_for_ranks("adaptive_max_pool{}d")
def adaptive_max_pool(rank: int, x: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    pairs = zip(x.shape[-rank:], per_axis(counts, rank), strict=True)
    return _max_at(x, [torch.minimum(*_bins(*pair, x.device)) for pair in pairs])


@_for_ranks("fractional_max_pool{}d")
def fractional_max_pool(
    rank: int, x: Tensor, size: list[int], counts: list[int], samples: Tensor
) -> tuple[Tensor, Tensor]:
    shifts = samples.view(*x.shape[:-rank], rank, 1).unbind(-2)
    windows = []
    for axis, shift in enumerate(shifts[::-1] if rank == 2 else shifts):
        room, count = x.shape[axis - rank] - size[axis], counts[axis]
        number, step = torch.arange(count, device=x.device), room / max(1, count - 1)
        starts = ((number + shift) * step).long() - (shift * step).long()
        starts = starts.masked_fill(number == count - 1, room)
        windows.append(starts[..., None] + torch.arange(size[axis], device=x.device))
    return _max_at(x, windows)


@_for_ranks("adaptive_max_pool{}d_backward")
@_for_ranks("fractional_max_pool{}d_backward")
def add_at_maxima(rank: int, seed: Tensor, x: Tensor, *rest: Any) -> Tensor:
    zeros = torch.zeros_like(x).flatten(-rank)
    return zeros.scatter_add(-1, rest[-1].flatten(-rank), seed.flatten(-rank)).view(x.shape)


@_for_ranks("max_unpool{}d")
def max_unpool(rank: int, x: Tensor, indices: Tensor, space: list[int], *_: Any) -> Tensor:
    zeros = x.new_zeros(*x.shape[:-rank], math.prod(space))
    return zeros.scatter(-1, indices.flatten(-rank), x.flatten(-rank)).unflatten(-1, space)
