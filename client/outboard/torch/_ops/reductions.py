"""Sums, extremes and other reductions along axes."""

from typing import Any

from outboard.torch._ops.lowering import Tensor, aten, expects, lowers, node, tensor, widened


def reduce(operator: str, x: Tensor, dims: list[int] | None, keepdim: bool, **more: Any) -> Tensor:
    """Reduce in the dtype in which the result is computed. No `dims` means all."""
    dtype = widened(expects().dtype)
    axes = dims if dims and x.ndim else None
    reduced = node(operator, x.to(dtype), axes, keepdims=keepdim, **more)
    return tensor(reduced, expects(), dtype=dtype)


@lowers(aten.sum.default, aten.sum.dim_IntList)
def total(x: Tensor, dims: list[int] | None = None, keepdim: bool = False, **_: Any) -> Tensor:
    return reduce("onnx.ReduceSum", x, dims, keepdim)


@lowers(aten.mean.default, aten.mean.dim)
def mean(x: Tensor, dims: list[int] | None = None, keepdim: bool = False, **_: Any) -> Tensor:
    return reduce("outboard.ReduceMean", x, dims, keepdim)
