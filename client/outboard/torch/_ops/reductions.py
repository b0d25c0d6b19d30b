"""Sums, extremes, norms and other reductions along axes, and the scans that go with them."""

import functools
import math
from typing import Any

import torch

from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import (
    Tensor,
    aten,
    expects,
    lowers,
    node,
    nodes,
    performs,
    prims,
    tensor,
    widened,
)

Dims = int | list[int] | None


def _axes(x: Tensor, dims: Dims) -> list[int]:
    """Return the axes that `dims` names. For PyTorch none means all, and a scalar has an axis 0."""
    named = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return [dim % x.ndim for dim in named if x.ndim]


def reduce(operator: str, x: Tensor, dims: Dims, keepdim: bool, **settings: Any) -> Tensor:
    """Reduce with one of the server's operators, in the dtype of `x`."""
    axes = _axes(x, dims)
    shape = [1 if k in axes else n for k, n in enumerate(x.shape) if keepdim or k not in axes]
    return tensor(node(operator, x, axes or None, keepdims=keepdim, **settings), x, shape=shape)


def _widened(x: Tensor) -> Tensor:
    """Return an operand in the dtype in which the operator's only result is computed."""
    return x.to(expects().dtype).to(widened(expects().dtype))


def _plain(operator: str, x: Tensor, dims: Dims = None, keepdim: bool = False, **_: Any) -> Tensor:
    return reduce(operator, _widened(x), dims, keepdim)


_PLAIN = {
    "onnx.ReduceSum": (aten.sum.default, aten.sum.dim_IntList, prims.sum),
    "onnx.ReduceProd": (aten.prod.default, aten.prod.dim_int, prims.prod),
    "onnx.ReduceMax": (aten.amax, aten.max.default, prims.amax),
    "onnx.ReduceMin": (aten.amin, aten.min.default, prims.amin),
    "outboard.ReduceMean": (aten.mean.default, aten.mean.dim),
    "onnx.ReduceLogSumExp": (aten.logsumexp.default,),
}
for _operator, _overloads in _PLAIN.items():
    lowers(*_overloads)(functools.partial(_plain, _operator))


def _truth(operator: str, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    # Unlike other reductions, these take an empty list for no axis at all.
    return x.bool() if dims == [] else reduce(operator, x.bool(), dims, keepdim)


lowers(aten.any.default, aten.any.dim, aten.any.dims)(functools.partial(_truth, "onnx.ReduceMax"))
lowers(aten.all.default, aten.all.dim, aten.all.dims)(functools.partial(_truth, "onnx.ReduceMin"))


def _position(operator: str, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Value:
    along = x.flatten() if dim is None or not x.ndim else x
    found = node(operator, along, axis=dim or 0)
    return node("onnx.Reshape", found, expects().shape, allowzero=True)


lowers(aten.argmax)(functools.partial(_position, "onnx.ArgMax"))
lowers(aten.argmin)(functools.partial(_position, "onnx.ArgMin"))


@lowers(aten.max.dim)
def largest(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.amax(dim, keepdim), x.argmax(dim, keepdim)


@lowers(aten.min.dim)
def smallest(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.amin(dim, keepdim), x.argmin(dim, keepdim)


def _spread(
    operator: str, x: Tensor, dims: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> Tensor:
    ddof = 1.0 if correction is None else float(correction)
    return reduce(operator, x, dims, keepdim, ddof=ddof)


lowers(aten.var.correction)(functools.partial(_spread, "outboard.ReduceVariance"))
lowers(aten.std.correction)(functools.partial(_spread, "outboard.ReduceStd"))


@lowers(prims.var)
def variance(x: Tensor, dims: list[int], correction: float | None = 1, **_: Any) -> Tensor:
    return _spread("outboard.ReduceVariance", x, dims, correction=correction)


@lowers(aten.linalg_vector_norm)
def norm(x: Tensor, order: float = 2, dims: Dims = None, keepdim: bool = False, **_: Any) -> Tensor:
    x = _widened(x)
    if order == 2:
        return reduce("onnx.ReduceL2", x, dims, keepdim)
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), _axes(x, dims), keepdim)
    if order == 0:
        return (x != 0).sum(dims, keepdim)
    return (x.abs() ** order).sum(dims, keepdim) ** (1 / order)


@performs(aten.equal.default)
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@performs(aten.allclose.default)
def all_close(*args: Any) -> bool:
    return bool(torch.isclose(*args).all())


@lowers(aten._assert_async)
def check(condition: Tensor, message: str = "an assertion failed") -> None:
    nodes("outboard.Check", 0, condition.bool(), message=message)


def _scan(operator: str, x: Tensor, dim: int, **_: Any) -> Tensor:
    x = _widened(x)
    return tensor(node(operator, x, dim), x) if x.ndim else x


lowers(aten.cumsum.default)(functools.partial(_scan, "onnx.CumSum"))
lowers(aten.cumprod.default)(functools.partial(_scan, "onnx.CumProd"))


@lowers(aten.logcumsumexp.default, aten._logcumsumexp)
def running_log_sum_exp(x: Tensor, dim: int) -> Value | Tensor:
    return node("onnx.LogCumSumExp", x, axis=dim) if x.ndim else x
