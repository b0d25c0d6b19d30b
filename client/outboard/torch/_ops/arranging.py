"""Operators that join, pad, repeat and reorder elements."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import Tensor, aten, cast, expects, lowers, node, prims


@lowers(aten.cat.default, prims.cat)
def concatenate(parts: list[Tensor], dim: int = 0) -> Value:
    # An empty vector may be joined to tensors of any rank.
    kept = [part.to(expects().dtype) for part in parts if part.ndim == expects().ndim]
    return node("onnx.Concat", *kept, axis=dim)


@lowers(aten.flip, prims.rev)
def flip(x: Tensor, dims: list[int]) -> Value:
    flipped = {dim % max(1, x.ndim) for dim in dims}
    return node("outboard.Index", x, key=["::-1" if k in flipped else "::" for k in range(x.ndim)])


@lowers(aten.tril)
def lower_triangle(x: Tensor, diagonal: int = 0) -> Value:
    return node("onnx.Trilu", x, diagonal, upper=False)


@lowers(aten.triu)
def upper_triangle(x: Tensor, diagonal: int = 0) -> Value:
    return node("onnx.Trilu", x, diagonal, upper=True)


@lowers(aten.constant_pad_nd)
def pad(x: Tensor, widths: list[int], value: float = 0) -> Value:
    # PyTorch lists both widths of each axis from the last back, and ONNX all the first ones first.
    pairs = [*widths, *[0] * (2 * x.ndim - len(widths))]
    ordered = pairs[-2::-2] + pairs[::-2]
    added, cropped = (torch.Size(max(0, sign * n) for n in ordered) for sign in (1, -1))
    return node("onnx.Pad", x, node("onnx.Sub", added, cropped), cast(value, x.dtype))


def _with_view_replaced(view: Callable[..., Tensor], x: Tensor, part: Tensor, *args: Any) -> Tensor:
    result = x.clone()
    if (selected := view(result, *args)).shape != part.shape:
        raise RuntimeError(
            f"expected src to have a size equal to the slice of self. src size = {part.shape}, "
            f"slice size = {selected.shape}"
        )
    selected.copy_(part)
    return result


def _view_gradient(view: Callable[..., Tensor], grad: Tensor, shape: list[int], *args: Any) -> Any:
    return _with_view_replaced(view, grad.new_zeros(shape), grad, *args)


for _name in ("diagonal", "select", "slice"):
    _view = getattr(aten, _name)
    lowers(getattr(aten, f"{_name}_scatter"))(functools.partial(_with_view_replaced, _view))
    lowers(getattr(aten, f"{_name}_backward"))(functools.partial(_view_gradient, _view))
