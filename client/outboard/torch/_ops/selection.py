"""Masks, and other operators whose results' shapes depend on contents.

Each of those reads one count. The rest is recorded with that count as a length, so that the server
need not plan for each count, as it would for its own NonZero.
"""

from typing import Any

import torch

from outboard.torch._ops.creation import iota
from outboard.torch._ops.lowering import (
    Tensor,
    aten,
    lowers,
    nodes,
    performs,
    refuse_unless,
    require,
    tensor,
)


def _packed(values: Tensor, mask: Tensor, size: int) -> Tensor:
    """Return the first `size` of a vector's elements that the mask marks, and zeros after them."""
    slots = torch.where(mask, mask.cumsum(0) - 1, size).clamp(max=size)  # The last slot is spare.
    return values.new_zeros(size + 1).index_put([slots], values, accumulate=True)[:size]


@lowers(aten.nonzero_static.default)
def first_nonzero(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if not x.ndim or not x.numel():
        return x.new_full((size, x.ndim), fill_value, dtype=torch.int64)
    mask = x.bool().flatten()
    positions = _packed(iota(x.numel()), mask, size)
    coordinates = [positions // step % n for step, n in zip(x.stride(), x.shape, strict=True)]
    is_found = iota(size) < mask.sum()
    return torch.where(is_found[:, None], torch.stack(coordinates, 1), fill_value)


@performs(aten.nonzero.default)
def nonzero(x: Tensor) -> Tensor:
    return x.nonzero_static(size=int(x.bool().sum()))


@performs(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    refuse_unless(mask.dtype == torch.bool, "masked_select", f"a mask of bools, not {mask.dtype}")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


@lowers(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    require(mask.sum() <= source.numel(), "the source has fewer elements than the mask marks")
    supply = torch.cat([source.new_zeros(1), source.flatten()])  # The ranks count from 1.
    ranks = mask.flatten().cumsum(0).clamp(max=source.numel()).view(mask.shape)
    return torch.where(mask, aten.index.Tensor(supply, [ranks]), x)


@lowers(aten.masked_scatter_backward.default)
def masked_scatter_backward(grad: Tensor, mask: Tensor, shape: list[int]) -> Tensor:
    grad, mask = torch.broadcast_tensors(grad, mask)
    return _packed(grad.flatten(), mask.flatten(), torch.Size(shape).numel()).view(shape)


@performs(aten.repeat_interleave.Tensor)
def count_repeats(repeats: Tensor, *, output_size: int | None = None) -> Any:
    if output_size is not None:
        return NotImplemented
    return aten.repeat_interleave.Tensor(repeats, output_size=max(0, int(repeats.sum())))


@lowers(aten.repeat_interleave.Tensor)
def repeat_positions(repeats: Tensor, *, output_size: int) -> Tensor:
    is_vector = repeats.ndim == 1 and repeats.dtype in (torch.int32, torch.int64)
    refuse_unless(is_vector, "repeat_interleave", "a vector of int32 or int64 for the repeats")
    require(repeats >= 0, "repeats cannot be negative")
    require(repeats.sum() == output_size, "output_size must be the sum of the repeats")
    return segment_ids(repeats.cumsum(0), output_size)


def segment_ids(ends: Tensor, count: int) -> Tensor:
    """Return how many of the ends, which lie on the last axis, each position has reached."""
    marks = ends.new_zeros(*ends.shape[:-1], count + 1, dtype=torch.int64)
    marks = marks.scatter_add(-1, ends.long().clamp(0, count), marks.new_ones(ends.shape))
    return marks[..., :count].cumsum(-1)


@performs(aten.bincount.default)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    is_vector = x.ndim == 1 and not x.is_floating_point() and x.dtype != torch.bool
    refuse_unless(is_vector and minlength >= 0, "bincount", "a vector of ints, and minlength >= 0")
    lowest, highest = torch.stack(x.long().aminmax()).tolist() if len(x) else (0, -1)
    refuse_unless(lowest >= 0, "bincount", f"numbers from 0 up, not {lowest}")
    if weights is None or not len(x):
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(max(highest + 1, minlength)).index_add(0, x.long(), weights)


def _runs(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return one row of each run of equal rows, each row's run, and the runs' lengths."""
    differs = (x != x.roll(1, 0)).unsqueeze(-1).flatten(1).any(1)
    is_first = differs | (iota(len(x)) == 0)
    firsts, runs = x[is_first], is_first.cumsum(0) - 1
    return firsts, runs, runs.new_zeros(len(firsts)).index_add(0, runs, torch.ones_like(runs))


def _distinct(x: Tensor, dim: int | None, wanted: list[bool], sorts: bool) -> tuple[Tensor, ...]:
    """Return the distinct elements or slices and, if each is wanted, the inverse map and counts."""
    rows = x.flatten() if dim is None else x.movedim(dim, 0)
    order = _sorting_order(rows) if sorts else iota(len(rows))
    values, runs, counts = _runs(rows[order])
    inverse = runs.scatter(0, order, runs)
    extras = inverse.view(x.shape) if dim is None else inverse, counts
    kept = [extra if w else extra.new_empty(0) for extra, w in zip(extras, wanted, strict=True)]
    return values.movedim(0, dim or 0), *kept


def _sorting_order(rows: Tensor) -> Tensor:
    if rows.ndim > 1:  # The server's inverse map ranks whole rows.
        rows = tensor(nodes("onnx.Unique", 4, rows, axis=0)[2], iota(len(rows)))
    return rows.argsort(stable=True)


@performs(aten._unique2.default)
def unique(x: Tensor, sorted: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    return _distinct(x, None, [inverse, counts], sorts=True)


@performs(aten._unique.default)
def unique_without_counts(*args: Any) -> Any:
    return unique(*args)[:2]


@performs(aten.unique_dim.default)
def unique_slices(x: Tensor, dim: int, *_: bool) -> Any:
    return _distinct(x, dim, [True, True], sorts=True)


@performs(aten.unique_consecutive.default)
def unique_consecutive(
    x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Any:
    return _distinct(x, dim, [inverse, counts], sorts=False)
