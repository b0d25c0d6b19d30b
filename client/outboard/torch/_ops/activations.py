"""Activations that the server has whole, and backwards for which PyTorch has no decomposition."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import Tensor, aten, gradients, lowers, node
from outboard.torch._ops.pointwise import pointwise


def _backward(forward: Callable[..., Value], gradient: Tensor, x: Tensor, **options: Any) -> Value:
    return gradients(functools.partial(forward, **options), [x], gradient)[0]


for _name, _operator in {"gelu": "onnx.Gelu", "silu": "onnx.Swish"}.items():
    _forward = functools.partial(node, _operator)
    pointwise(getattr(aten, _name))(_forward)
    pointwise(getattr(aten, f"{_name}_backward"))(functools.partial(_backward, _forward))


@lowers(aten.hardshrink_backward, aten.softshrink_backward)
def shrink_backward(gradient: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where(x.abs() <= limit, 0, gradient)
