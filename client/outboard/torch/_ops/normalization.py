"""Softmax and the normalisation layers. Backward is PyTorch's formula, from what forward saved."""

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
    tensor,
    widened,
)
from outboard.torch._ops.whole import composes, whole


def _along(operator: str, x: Tensor, dim: int) -> Tensor:
    if not x.is_floating_point():
        raise NotImplementedError(f"softmax is not implemented for {x.dtype}")
    rows = torch.atleast_1d(x).to(widened(expects().dtype))
    y = tensor(node(operator, rows, axis=dim), rows)
    # The server takes a row of -inf as masked, whereas PyTorch makes NaN of any infinite maximum.
    peak = node("onnx.ReduceMax", rows, [dim])
    return tensor(node("onnx.Add", y, node("onnx.Sub", peak, peak)), rows).view(x.shape)


@lowers(aten._softmax)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _along("onnx.Softmax", x, dim)


@lowers(aten._log_softmax)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _along("onnx.LogSoftmax", x, dim)


@lowers(aten.native_layer_norm)
def layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    y, *moments = expects()
    wide = widened(x.dtype)
    settings = {"axis": -len(shape), "epsilon": eps, "stash_type": wide}
    first, *others = nodes("onnx.LayerNormalization", 3, x, weight, bias, **settings)
    return [tensor(first, y), *(tensor(value, moments[0], dtype=wide) for value in others)]


@composes(aten.rms_norm.default)
def normalize_by_rms(
    x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return rms_norm(x, shape, weight, eps)[0]


@whole
def rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> list[Tensor]:
    on_meta = (None if t is None else torch.empty_like(t, device="meta") for t in (x, weight))
    torch.rms_norm(next(on_meta), shape, next(on_meta), eps)  # This checks the arguments.
    eps = torch.finfo(widened(x.dtype)).eps if eps is None else eps
    return [tensor(node("onnx.RMSNormalization", x, weight, axis=-len(shape), epsilon=eps), x)]


@composes(aten._weight_norm.default, always=True)
def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


def _scale_and_shift(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    return [
        x.new_ones(x.shape[1]) if weight is None else weight,
        x.new_zeros(x.shape[1]) if bias is None else bias,
    ]


@lowers(aten.native_group_norm)
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> list[Value | Tensor]:
    parameters = _scale_and_shift(x, weight, bias)
    y = node("onnx.GroupNormalization", x, *parameters, num_groups=groups, epsilon=eps)
    # The server finds that these are the moments which it has just computed.
    grouped = x.view(batch, groups, channels // groups * area)
    wide = widened(x.dtype)
    _, *moments = nodes("onnx.LayerNormalization", 3, grouped, epsilon=eps, stash_type=wide)
    return [y, *(tensor(m, x, dtype=wide, shape=(batch, groups, 1)).squeeze(2) for m in moments)]


@performs(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def evaluate_batch_norm(x: Tensor, *settings: Any) -> Any:
    """Evaluation saves no moments, although the meta kernel expects some."""
    *parameters, training, momentum, eps = settings
    if training:
        return NotImplemented
    y, mean, _ = aten._native_batch_norm_legit_no_training(x, *parameters, momentum, eps)
    return y, mean.new_empty(0), mean.new_empty(0)


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm_by_statistics(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> list[Value | Tensor]:
    parameters = _scale_and_shift(x, weight, bias)
    y = node("onnx.BatchNormalization", x, *parameters, mean, variance, epsilon=eps)
    return [y, mean.clone(), (variance + eps).rsqrt()]


@lowers(aten.native_batch_norm, aten._native_batch_norm_legit.default)
def train_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value | Tensor]:
    """This moves the running statistics, although the schema may not say so."""
    operands = x, *_scale_and_shift(x, weight, bias)
    # With a momentum of 0, the server's running statistics are the batch's own.
    zeros = x.new_zeros(x.shape[1], dtype=widened(x.dtype))
    settings = {"epsilon": eps, "momentum": 0.0, "training_mode": True}
    y, *moments = nodes("onnx.BatchNormalization", 3, *operands, zeros, zeros, **settings)
    mean, variance = (tensor(moment, zeros) for moment in moments)
    count = x.shape[0] * math.prod(x.shape[2:])
    for running, new in (running_mean, mean), (running_variance, variance * count / (count - 1)):
        if running is not None:
            running.copy_(momentum * new + (1 - momentum) * running.to(new.dtype))
    return [y, mean, (variance + eps).rsqrt()]
