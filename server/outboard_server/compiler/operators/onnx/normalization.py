"""Normalisation layers."""

import math

import numpy as np

from outboard_kernels.dtypes import FLOAT32
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import norms, reductions
from outboard_server.compiler.operators.arguments import require_shape
from outboard_server.compiler.operators.registry import Ints, operator
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.scope import Scope


@operator("onnx", "LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: np.dtype = FLOAT32,
) -> tuple[Value, Value, Value]:
    """Standardises over the axes from `axis` on; also returns the mean and 1 / deviation."""
    mean, variance = reductions.moments(x, range(p.axis_of(x, axis), x.ndim))
    y = norms.affine(norms.standardize(x, mean, variance, epsilon), scale, bias)
    spread = norms.inverse_deviation(variance, epsilon)
    return y.astype(p.floating(x).dtype), mean.astype(stash_type), spread.astype(stash_type)


@operator("onnx", "RMSNormalization")
def rms_normalization(
    x: Value,
    scale: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: np.dtype = FLOAT32,
) -> Value:
    """Divides by the root mean square over the axes from `axis` on."""
    wide = p.widened(x)
    mean_square = (wide * wide).mean(range(p.axis_of(x, axis), x.ndim), keepdims=True)
    y = norms.affine(wide / p.sqrt(mean_square + epsilon), scale, None)
    return y.astype(p.floating(x).dtype)


@operator("onnx", "BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    running_mean: Value,
    running_variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: bool = False,
    scope: Scope,
) -> list[Value]:
    """Standardises each channel. Training uses the batch's moments, and updates running ones."""
    if not scope.is_training(training_mode):
        y = norms.batch_norm_inference(x, scale, bias, running_mean, running_variance, epsilon)
        return [y, running_mean, running_variance]
    mean, variance = norms.batch_moments(x)
    return [
        norms.batch_norm_training(x, scale, bias, mean, variance, epsilon),
        norms.running_average(running_mean, mean, momentum),
        norms.running_average(running_variance, variance, momentum),
    ]


@operator("onnx", "BatchNormalization@13")
def batch_normalization_13(
    x: Value,
    scale: Value,
    bias: Value,
    running_mean: Value,
    running_variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    output_count: int,
    scope: Scope,
) -> list[Value]:
    """Trains if more than one output is named; the last two are the batch's mean and variance.

    Without `spatial`, each element of a sample is a channel of its own.
    """
    shape, vectors = x.shape, [scale, bias, running_mean, running_variance]
    if not spatial:
        x = x.reshape(*shape[:1], math.prod(shape[1:]))
        vectors = [vector.reshape(vector.size) for vector in vectors]
    y, *running = batch_normalization(
        x, *vectors, epsilon=epsilon, momentum=momentum, training_mode=output_count > 1, scope=scope
    )
    statistics = [*running, *(moment.astype(y.dtype) for moment in norms.batch_moments(x))]
    return [p.reshape(y, shape), *(p.reshape(s, running_mean.shape) for s in statistics)]


@operator("onnx", "InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    """Standardises each channel of each sample."""
    return norms.group_norm(x, scale, bias, max(1, norms.channel_count(x)), epsilon)[0]


@operator("onnx", "GroupNormalization")
def group_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: np.dtype = FLOAT32,
) -> Value:
    """Standardises each sample's groups of channels, then scales and shifts each channel."""
    return norms.group_norm(x, scale, bias, num_groups, epsilon)[0]


@operator("onnx", "GroupNormalization@20")
def group_normalization_20(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    """GroupNormalization, with a scale and a bias for each group instead of each channel."""
    require_shape(scale, (num_groups,), "the scale")
    require_shape(bias, (num_groups,), "the bias")
    members = norms.channel_count(x) // max(1, num_groups)
    scale, bias = (
        p.broadcast_to(p.expand_dims(vector, 1), (num_groups, members)).reshape(-1)
        for vector in (scale, bias)
    )
    return group_normalization(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@operator("onnx", "MeanVarianceNormalization")
def mean_variance_normalization(
    x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    """`(x - mean) / (deviation + epsilon)` over the axes."""
    mean, variance = reductions.moments(x, axes or None)
    return ((p.widened(x) - mean) / (p.sqrt(variance) + epsilon)).astype(p.floating(x).dtype)


@operator("onnx", "LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: float = 2) -> Value:
    """Divides by the p-norm along an axis. A vector of zeros stays as it is."""
    return _divided_by_norm(x, *norms.scaled_lp_norm(x, p, axis))


def _divided_by_norm(x: Value, unit: Value, multiple: Value) -> Value:
    divisor = p.where(p.equal(multiple, 0), 1, multiple)
    return (p.widened(x) / unit / divisor).astype(p.floating(x).dtype)


@operator("onnx", "LRN")
def lrn(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    """`x / (bias + alpha * m) ** beta`, where m is the mean square of `size` nearby channels."""
    return norms.local_response_norm(x, size, alpha, beta, bias)[0]
