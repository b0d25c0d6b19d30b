"""Normalisation layers, fused with the additions before them."""

from typing import Literal

import numpy as np

from outboard_kernels.dtypes import FLOAT32
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import activations, norms
from outboard_server.compiler.operators.arguments import require_rank, require_shape
from outboard_server.compiler.operators.microsoft.activations import biased
from outboard_server.compiler.operators.onnx.normalization import (
    layer_normalization,
    rms_normalization,
)
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


# ONNX Runtime puts this operator of its own in ONNX's domain.
@operator("onnx", "SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: np.dtype = FLOAT32,
) -> tuple[Value, Value]:
    """ONNX Runtime's name for RMSNormalization. Also returns 1 / the root mean square."""
    wide = p.widened(x)
    mean_square = (wide * wide).mean(range(p.axis_of(x, axis), x.ndim), keepdims=True)
    y = rms_normalization(wide, scale, axis=axis, epsilon=epsilon).astype(p.floating(scale).dtype)
    return y, norms.inverse_deviation(mean_square, epsilon).astype(stash_type)


def _residual(x: Value, skip: Value, bias: Value | None) -> Value:
    """Return `x + skip + bias`, in at least 32 bits."""
    return biased(norms.affine(p.widened(x), None, skip), bias)


@operator("microsoft", "SkipLayerNormalization")
def skip_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    """LayerNormalization of `x + skip + bias`; also its mean, 1 / deviation, and that sum."""
    total, dtype = _residual(x, skip, bias), p.floating(x).dtype
    y, mean, spread = layer_normalization(total, gamma, beta, epsilon=epsilon)
    return [y.astype(dtype), mean, spread, total.astype(dtype)]


@operator("microsoft", "SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    """RMSNormalization of `x + skip + bias`; also zeros, 1 / the root mean square, and that sum."""
    total, dtype = _residual(x, skip, bias), p.floating(x).dtype
    y, spread = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return [y.astype(dtype), p.zeros_like(spread), spread, total.astype(dtype)]


@operator("microsoft", "GroupNorm")
def group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: bool = True,
    epsilon: float = 1e-5,
) -> Value:
    """GroupNormalization, and then SiLU if `activation` is 1."""
    axis = -1 if channels_last else 1
    y = norms.group_norm(p.moveaxis(p.widened(x), axis, 1), gamma, beta, groups, epsilon)[0]
    y = activations.swish(y, 1) if activation else y
    return p.moveaxis(y, 1, axis).astype(p.floating(x).dtype)


@operator("microsoft", "SkipGroupNorm")
def skip_group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: bool = True,
    epsilon: float = 1e-5,
) -> tuple[Value, Value]:
    """GroupNorm of `x + skip + bias`, and that sum. `skip` may be just (batch, channels)."""
    require_rank(x, 4)
    axis = -1 if channels_last else 1
    if skip.ndim == 2:
        require_shape(skip, (x.shape[0], x.shape[axis]), "a skip without spatial axes")
        skip = p.expand_dims(skip, (1, 2) if channels_last else (2, 3))
    total = norms.affine(p.widened(x), None, skip)
    total = total if bias is None else total + norms.per_channel(bias, x, axis)
    y = group_norm(
        total,
        gamma,
        beta,
        activation=activation,
        groups=groups,
        channels_last=channels_last,
        epsilon=epsilon,
    )
    return y.astype(p.floating(x).dtype), total.astype(p.floating(x).dtype)
