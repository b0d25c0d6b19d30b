"""Sorting, and what is found by it. Ties keep their order, and NaN is above every number."""

from typing import Any

import torch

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
