"""Operators that read or write the elements that tensors of indices name."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch._prims_common import is_expandable_to

from outboard.torch._lazy import lines
from outboard.torch._lazy.fragments import Length
from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import (
    Number,
    Tensor,
    aten,
    cast,
    expects,
    lowers,
    node,
    performs,
    refuse_unless,
    tensor,
    widened,
)
from outboard.torch._tensors.tensor import DEVICE

_Indices = list[Tensor | None]
_MASKS = (torch.bool, torch.uint8)
# For each of PyTorch's reductions, this has ONNX's name and the element that changes nothing.
REDUCTIONS = {
    "sum": ("add", 0), "mean": ("add", 0), "prod": ("mul", 1), "amax": ("max", -math.inf),
    "amin": ("min", math.inf),
}  # fmt: skip


def checked(index: Tensor, extent: int) -> Tensor:
    """Return indices that fail the run unless they are from 0 to `extent` - 1."""
    return tensor(node("outboard.CheckIndices", index, Length(extent)), index, dtype=torch.int64)


def _along(dim: int, x: Tensor, index: Tensor) -> _Indices:
    """Return the indices that apply a vector along one axis."""
    return [*[None] * (dim % x.ndim), index.reshape(-1)]


def _key(indices: _Indices) -> list[str]:
    return ["::" if index is None else "tensor" for index in indices]


def _given(indices: _Indices) -> list[Tensor]:
    return [index for index in indices if index is not None]


def _are_plain(indices: _Indices) -> bool:
    return all(index.dtype not in _MASKS and not index.is_cpu for index in _given(indices))


def _plain(x: Tensor, indices: _Indices) -> _Indices:
    """Return the indices as integers on the device. A mask gives some for each of its axes."""
    plain: _Indices = []
    for index in indices:
        is_mask = index is not None and index.dtype in _MASKS
        plain += _fitted(index, x, len(plain)).nonzero().unbind(1) if is_mask else [index]
    return [None if index is None else index.to(DEVICE) for index in plain]


def _fitted(mask: Tensor, x: Tensor, dim: int) -> Tensor:
    if mask.shape != x.shape[dim : dim + mask.ndim]:
        raise IndexError(
            f"at {lines.current()}: a mask of the shape {list(mask.shape)} does not match a tensor "
            f"of the shape {list(x.shape)} from axis {dim} on"
        )
    return mask.bool()


@performs(aten.index.Tensor)
def index_by_any(x: Tensor, indices: _Indices) -> Any:
    return NotImplemented if _are_plain(indices) else aten.index.Tensor(x, _plain(x, indices))


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Tensor, indices: _Indices) -> Value:
    return node("outboard.Index", x, *_given(indices), key=_key(indices))


@performs(aten.index_put.default)
def put_by_any(x: Tensor, indices: _Indices, values: Tensor, accumulate: bool = False) -> Any:
    if _are_plain(indices):
        return NotImplemented
    (mask, *others), dim = _given(indices), _key(indices).index("tensor")
    if not others and mask.dtype in _MASKS:
        inner = x.ndim - dim - _fitted(mask, x, dim).ndim
        if math.prod(values.shape[: max(0, values.ndim - inner)]) == 1:
            # All places that the mask marks get the same, so their number need not be read.
            _check_values(values, x.dtype, (*x.shape[:dim], 1, *x.shape[x.ndim - inner :]))
            marks = mask.to(DEVICE, torch.bool).view(*mask.shape, *[1] * inner)
            return torch.where(marks, x + values if accumulate else values, x).reshape(x.shape)
    return aten.index_put.default(x, _plain(x, indices), values, accumulate)


@performs(aten.index_put_.default, aten._index_put_impl_.default)
def put_in_place(
    x: Tensor, indices: _Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    return x.copy_(aten.index_put.default(x, indices, values, accumulate))


@lowers(aten.index_put.default, aten._unsafe_index_put)
def index_put(x: Tensor, indices: _Indices, values: Tensor, accumulate: bool = False) -> Value:
    # The meta kernel of `index_put` checks nothing, whereas that of `index` does.
    shape = aten.index.Tensor(
        x.to("meta"), [i if i is None else i.to("meta") for i in indices]
    ).shape
    _check_values(values, x.dtype, shape)
    mode = "add" if accumulate else "set"
    return node("outboard.Scatter", x, values, *_given(indices), key=_key(indices), mode=mode)


def _check_values(values: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> None:
    fits = values.dtype == dtype and is_expandable_to(values.shape, tuple(shape))
    refuse_unless(fits, "index_put", f"values of {dtype} that broadcast to {list(shape)}")


@lowers(aten.take.default)
def take(x: Tensor, index: Tensor) -> Tensor:
    """PyTorch's decomposition would read an index that has no axes."""
    refuse_unless(index.dtype == torch.int64, "take", f"int64 indices, not {index.dtype}")
    return aten.index.Tensor(x.flatten(), [index])


@lowers(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([index], source.reshape(index.shape), accumulate).view(x.shape)


@lowers(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor) -> Value:
    x = torch.atleast_1d(x)
    selected = node("onnx.Gather", x, checked(index.reshape(-1), x.shape[dim]), axis=dim)
    return node("onnx.Reshape", selected, expects().shape, allowzero=True)


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor, numbers=True)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor | Number) -> Tensor:
    target = torch.atleast_1d(x)
    return aten.index_put(target, _along(dim, target, index), cast(value, x.dtype)).view(x.shape)


def _with_checked_index(
    op: OpOverload, x: Tensor, dim: int, index: Tensor, source: Tensor, **options: Any
) -> Tensor:
    """PyTorch's decompositions take a negative index and broadcast, unlike its kernels."""
    ours, theirs = (list(torch.atleast_1d(t).shape) for t in (x, source))
    extent, ours[dim] = ours[dim], index.numel()
    refuse_unless(ours == theirs, op.overloadpacket.__name__, f"a source of the shape {ours}")
    return decomposition_table[op](x, dim, checked(index, extent), source, **options)


for _op in (aten.index_add.default, aten.index_copy.default):
    lowers(_op)(functools.partial(_with_checked_index, _op))


@lowers(aten.index_reduce.default)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: Any
) -> Tensor:
    source = torch.atleast_1d(source)
    index = index.reshape(-1, *[1] * (source.ndim - 1 - dim % source.ndim)).expand(source.shape)
    return scatter_reduce(x, dim, index, source, reduce, **options)


@lowers(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if not index.numel():
        return x.new_empty(index.shape)
    x, index = torch.atleast_1d(x, index)
    gathered = node("onnx.GatherElements", x, checked(index, x.shape[dim]), axis=dim)
    return tensor(gathered, x, shape=index.shape).view(expects().shape)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor, reduction: str) -> Tensor:
    if not index.numel():
        return x
    target, index = torch.atleast_1d(x, index)
    corner = source[tuple(map(slice, index.shape))] if source.ndim else source.expand(index.shape)
    index = checked(index, target.shape[dim])
    written = node("onnx.ScatterElements", target, index, corner, axis=dim, reduction=reduction)
    return tensor(written, target).view(x.shape)


@lowers(aten.scatter, numbers=True)
def scatter(
    x: Tensor, dim: int, index: Tensor, source: Tensor | Number, *, reduce: str = "none"
) -> Tensor:
    return _scatter(x, dim, index, cast(source, x.dtype), reduce.replace("multiply", "mul"))


@lowers(aten.scatter_add.default)
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter(x, dim, index, source, "add")


@lowers(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    reduction, neutral = REDUCTIONS[reduce]
    if not include_self:  # The cast takes an infinity to an integer dtype's limit.
        start = cast(neutral if x.dtype != torch.bool else neutral > 0, x.dtype)
        x = _scatter(x, dim, index, start, "none")
    if reduce != "mean":
        return _scatter(x, dim, index, source, reduction)
    wide, counts = widened(x.dtype), torch.full_like(x, include_self, dtype=torch.int64)
    totals = _scatter(x.to(wide), dim, index, source.to(wide), "add")
    counts = _scatter(counts, dim, index, counts.new_ones(()), "add").clamp(min=1)
    return totals / counts if x.is_floating_point() else totals // counts
