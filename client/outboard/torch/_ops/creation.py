"""Tensors that are made from numbers alone. PyTorch makes the others by filling an empty one."""

from typing import Any

import torch

from outboard.torch._lazy.fragments import Length
from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import Number, Tensor, aten, cast, expects, lowers, node, prims
from outboard.torch._tensors import access


def iota(count: int) -> Tensor:
    """Return 0, 1, ..., count - 1."""
    return access.as_tensor(node("onnx.Range", 0, Length(count), 1), torch.int64, (count,))


def length(count: int) -> Tensor:
    """Return a length as a scalar that the server knows when it plans."""
    return access.as_tensor(node("onnx.Cast", Length(count), to=torch.int64), torch.int64, ())


@lowers(aten.arange.default, aten.arange.start, aten.arange.start_step)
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


@lowers(aten.eye)
def eye(*_: int, **__: Any) -> Tensor:
    rows, columns = expects().shape
    return iota(rows)[:, None] == iota(columns)


@lowers(aten.linspace.default)
def linspace(start: float, end: float, count: int, **_: Any) -> Value:
    if not expects().is_floating_point():
        start, end = int(start), int(end)
    points = node("outboard.Linspace", start, end, Length(count), dtype=torch.float64)
    return node("onnx.Cast", points, to=expects().dtype)
