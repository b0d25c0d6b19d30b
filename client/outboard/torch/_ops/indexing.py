"""Operators that read or write the elements that tensors of indices name."""

from typing import Any

import torch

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
    tensor,
)
from outboard.torch._tensors.tensor import DEVICE

_Indices = list[Tensor | None]
_MASKS = (torch.bool, torch.uint8)


def checked(index: Tensor, extent: int) -> Tensor:
    """Return indices that fail the run unless they are from 0 to `extent` - 1."""
    return tensor(node("outboard.CheckIndices", index, Length(extent)), index, dtype=torch.int64)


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
        if index is None or index.dtype not in _MASKS:
            plain.append(index)
        elif index.shape == x.shape[len(plain) : len(plain) + index.ndim]:
            plain += index.nonzero().unbind(1)
        else:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the "
                f"indexed tensor {list(x.shape)} at index {len(plain)}"
            )
    return [None if index is None else index.to(DEVICE) for index in plain]


@performs(aten.index.Tensor)
def index_by_any(x: Tensor, indices: _Indices) -> Any:
    return NotImplemented if _are_plain(indices) else aten.index(x, _plain(x, indices))


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Tensor, indices: _Indices) -> Value:
    return node("outboard.Index", x, *_given(indices), key=_key(indices))


@performs(aten.index_put_.default, aten._index_put_impl_.default)
def put_by_any(
    x: Tensor, indices: _Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Any:
    if _are_plain(indices):
        return x.copy_(aten.index_put(x, indices, values, accumulate))
    return put_by_any(x, _plain(x, indices), values, accumulate)


@performs(aten.index_put.default)
def copy_and_put_by_any(x: Tensor, indices: _Indices, *args: Any) -> Any:
    return NotImplemented if _are_plain(indices) else put_by_any(x.clone(), indices, *args)


@lowers(aten.index_put.default, aten._unsafe_index_put)
def put(x: Tensor, indices: _Indices, values: Tensor, accumulate: bool = False) -> Value:
    mode = "add" if accumulate else "set"
    return node("outboard.Scatter", x, values, *_given(indices), key=_key(indices), mode=mode)


@lowers(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = torch.atleast_1d(x)
    selected = node("onnx.Gather", x, checked(index.reshape(-1), x.shape[dim]), axis=dim)
    return tensor(node("onnx.Reshape", selected, expects().shape, allowzero=True), expects())


@lowers(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if not index.numel():
        return x.new_empty(index.shape)
    x, index = torch.atleast_1d(x, index)
    gathered = node("onnx.GatherElements", x, checked(index, x.shape[dim]), axis=dim)
    return tensor(gathered, x, shape=index.shape).view(expects().shape)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor, reduction: str) -> Tensor:
    if not index.numel():
        return x.clone()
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
