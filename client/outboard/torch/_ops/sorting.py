"""Sorting, and what is found by it. Ties keep their order, and NaN is above every number."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from outboard.torch._lazy import lines
from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import (
    Number,
    Tensor,
    aten,
    cast,
    common_dtype,
    expects,
    lowers,
    node,
    nodes,
    tensor,
    widened,
)


def _only_element(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return a scalar and its position, which is all that any order makes of it."""
    return x, torch.zeros_like(x, dtype=torch.int64)


@lowers(aten.sort.default)
def sort(x: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return _only_element(x)
    order = node("outboard.ArgSort", x, axis=dim, descending=descending)
    values = node("outboard.TakeAlongAxis", x, order, axis=dim)
    return tensor(values, x), tensor(order, x, dtype=torch.int64)


@lowers(aten.sort.stable)
def sort_stably(x: Tensor, *, stable: bool | None, **options: Any) -> tuple[Tensor, Tensor]:
    return sort(x, **options)


@lowers(aten.topk)
def top_k(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value] | tuple[Tensor, Tensor]:
    if not x.ndim:
        return _only_element(x)
    return nodes("onnx.TopK", 2, x, torch.Size([k]), axis=dim, largest=largest)


def take(x: Tensor, positions: Tensor, dim: int = -1) -> Tensor:
    """Return the elements at some positions along an axis. The other axes of `x` broadcast."""
    return tensor(node("outboard.TakeAlongAxis", x, positions, axis=dim), positions, dtype=x.dtype)


@lowers(aten.searchsorted, numbers=True)
def search(
    sequence: Tensor,
    values: Tensor | Number,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Bisect for all values at once, by settling each bit of the answer from the highest down."""
    dtype = common_dtype(sequence, values)
    sequence = (sequence if sorter is None else take(sequence, sorter)).to(dtype)
    values = cast(values, dtype)
    if sequence.ndim == 1:
        values = values.flatten()
    length = cast(node("outboard.Length", sequence, axis=-1), torch.int64)
    count = torch.zeros_like(values, dtype=torch.int64)
    for bit in reversed(range(sequence.shape[-1].bit_length())):
        more = (count + 2**bit).minimum(length)
        last = take(sequence, more - 1)
        count = torch.where(
            last > values if right or side == "right" else last >= values, count, more
        )
    return count.reshape(expects().shape)


@lowers(aten.bucketize, numbers=True)
def bucketize(values: Tensor | Number, boundaries: Tensor, **options: Any) -> Tensor:
    return search(boundaries, values, **options)


def _ranked(
    x: Tensor, dim: int, keepdim: bool, rank: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return one element of each row along `dim`, and its position.

    `rank` says which: it is given the sorted rows along the last axis, and keeps that axis.
    """
    if not x.ndim:
        return _only_element(x)
    if not x.shape[dim]:
        raise IndexError(f"at {lines.current()}: expected the axis {dim} to have an element")
    rows, order = sort(x.movedim(dim, -1))
    chosen = rank(rows).expand(*rows.shape[:-1], 1)
    value, position = (take(found, chosen).movedim(-1, dim) for found in (rows, order))
    return (value, position) if keepdim else (value.squeeze(dim), position.squeeze(dim))


@lowers(aten.kthvalue.default)
def kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _ranked(x, dim, keepdim, lambda rows: cast(k - 1, torch.int64))


def _median(skips_nans: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    def rank(rows: Tensor) -> Tensor:
        numbers = (rows == rows).sum(-1, keepdim=True)
        middle = (numbers - 1).relu() // 2
        return middle if skips_nans else torch.where(rows[..., -1:].isnan(), numbers, middle)

    if dim is not None:
        return _ranked(x, dim, keepdim, rank)
    return _ranked(x.flatten(), 0, False, rank)[0] if x.numel() else cast(math.nan, x.dtype)


lowers(aten.median.default, aten.median.dim)(functools.partial(_median, False))
lowers(aten.nanmedian.default, aten.nanmedian.dim)(functools.partial(_median, True))


@lowers(aten.mode.default)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    def end_of_longest_run(rows: Tensor) -> Tensor:
        places = torch.arange(rows.shape[-1], device=x.device)
        starts = torch.where(rows == rows.roll(1, -1), 0, places).cummax(-1).values
        return (places - starts).argmax(-1, keepdim=True)

    return _ranked(x, dim, keepdim, end_of_longest_run)


def _running_extreme(beats: Callable[..., Tensor], x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return each prefix's last extreme and its position. Each round looks twice as far back."""
    if not x.ndim:
        return _only_element(x)
    x = x.movedim(dim, -1)
    places = torch.arange(x.shape[-1], device=x.device)
    positions = places.expand(x.shape)
    for bit in range((x.shape[-1] - 1).bit_length()):
        back = (places - 2**bit).relu()
        earlier = x.index_select(-1, back)
        stays = beats(x, earlier) | x.isnan()
        x, positions = (
            x.where(stays, earlier),
            positions.where(stays, positions.index_select(-1, back)),
        )
    return x.movedim(-1, dim), positions.movedim(-1, dim)


lowers(aten.cummax.default)(functools.partial(_running_extreme, torch.ge))
lowers(aten.cummin.default)(functools.partial(_running_extreme, torch.le))


@lowers(aten.histc)
def histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    x = x.flatten().to(widened(x.dtype) if x.is_floating_point() else torch.float64)
    start, stop = (
        x.aminmax() if low == high and x.numel() else (cast(k, x.dtype) for k in (low, high))
    )
    aten._assert_async(start.isfinite() & stop.isfinite(), "the range is not finite")
    margin = (start == stop).to(x.dtype)
    start, stop = start - margin, stop + margin
    place = ((x - start) * bins / (stop - start)).long().clamp(0, bins - 1)
    is_inside = (x >= start) & (x <= stop)
    return place.new_zeros(bins).index_add(0, place, is_inside.long())
