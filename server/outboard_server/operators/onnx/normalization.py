"""Normalisation layers."""

from outboard_server import functions as f
from outboard_server import primitives as p
from outboard_server.operators.registry import operator
from outboard_server.primitives import Value


@operator("onnx", "LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> tuple[Value, Value, Value]:
    """Standardises over the axes from `axis` on; also gives the mean and 1 / deviation."""
    mean, variance = f.moments(x, range(p.axis_of(x, axis), x.ndim))
    y = f.affine(f.standardize(x, mean, variance, epsilon), scale, bias)
    return y.astype(p.floating(x).dtype), mean, 1 / p.sqrt(variance + epsilon)


@operator("onnx", "RMSNormalization")
def rms_normalization(
    x: Value, scale: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Value:
    """Divides by the root mean square over the axes from `axis` on."""
    wide = p.widened(x)
    mean_square = (wide * wide).mean(range(p.axis_of(x, axis), x.ndim), keepdims=True)
    return f.affine(wide / p.sqrt(mean_square + epsilon), scale, None).astype(p.floating(x).dtype)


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
) -> list[Value]:
    """Standardises each channel. Training uses the batch's moments, and updates running ones."""
    running = [running_mean, running_variance]
    mean, variance = (f.per_channel(moment, x) for moment in running)
    if training_mode:
        mean, variance = f.moments(x, [0, *range(2, x.ndim)])
        running = [
            (momentum * old + (1 - momentum) * p.reshape(new, old.shape)).astype(old.dtype)
            for old, new in zip(running, (mean, variance), strict=True)
        ]
    standardized = f.standardize(x, mean, variance, epsilon)
    y = f.affine(standardized, f.per_channel(scale, x), f.per_channel(bias, x))
    return [y.astype(p.floating(x).dtype), *running]
