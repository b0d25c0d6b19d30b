"""Tensors that are made from numbers alone. PyTorch makes the others by filling an empty one."""

from typing import Any

import torch
from torch._decomp import decomposition_table

from outboard.torch._lazy.fragments import Length
from outboard.torch._ops.lowering import (
    Number,
    Tensor,
    aten,
    cast,
    expects,
    lowers,
    node,
    prims,
    tensor,
)
from outboard.torch._tensors import access


def iota(count: int) -> Tensor:
    """Return 0, 1, ..., count - 1."""
    return access.as_tensor(node("onnx.Range", 0, Length(count), 1), torch.int64, (count,))


@lowers(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.range.step)
def arange(*bounds: float, **_: Any) -> Tensor:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    exact = torch.float64 if expects().is_floating_point() else torch.int64
    return cast(start, exact) + cast(step, exact) * iota(len(expects()))


@lowers(prims.iota)
def progression(count: int, *, start: int, step: int, **_: Any) -> Tensor:
    return start + step * iota(count)


@lowers(aten.scalar_tensor, numbers=True)
def scalar_tensor(value: Number, **_: Any) -> Tensor:
    return cast(value, expects().dtype)


@lowers(aten._efficientzerotensor)
def known_zeros(shape: list[int], **options: Any) -> Tensor:
    return torch.zeros(shape, **options)


@lowers(aten.eye)
def eye(*_: int, **__: Any) -> Tensor:
    rows, columns = expects().shape
    return iota(rows)[:, None] == iota(columns)


@lowers(aten.linspace, numbers=True)
def linspace(start: Tensor | Number, end: Tensor | Number, count: int, **_: Any) -> Tensor:
    exact = torch.float64 if expects().is_floating_point() else torch.int64
    return _spaced(cast(start, exact), cast(end, exact), count)


@lowers(aten.logspace, numbers=True)
def logspace(
    start: Tensor | Number, end: Tensor | Number, count: int, base: float = 10, **_: Any
) -> Tensor:
    return base ** _spaced(start, end, count)


def _spaced(start: Tensor | Number, end: Tensor | Number, count: int) -> Tensor:
    points = node("outboard.Linspace", start, end, Length(count), dtype=torch.float64)
    return tensor(points, expects(), dtype=torch.float64)


@lowers(aten.fft_rfftfreq)
def real_frequencies(count: int, spacing: float = 1, **_: Any) -> Tensor:
    return iota(count // 2 + 1).double() / (count * spacing)


@lowers(aten.fft_fftfreq)
def frequencies(count: int, spacing: float = 1, **_: Any) -> Tensor:
    return ((iota(count) + count // 2) % count - count // 2).double() / (count * spacing)


# These have decompositions, but a factory reaches the device only if it is registered.
for _op in (aten.tril_indices.default, aten.triu_indices.default):
    lowers(_op)(decomposition_table[_op])
