"""Sorting, and what is found by it. Ties keep their order, and NaN is above every number."""

from typing import Any

import torch

from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import Tensor, aten, lowers, node, nodes, tensor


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
