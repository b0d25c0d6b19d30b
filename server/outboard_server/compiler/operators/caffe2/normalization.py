"""Layers that normalise or rescale channels."""

import math

from outboard_protocol.errors import GraphError, InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import norms, reductions
from outboard_server.compiler.operators.arguments import require_shape
from outboard_server.compiler.operators.caffe2.windows import (
    Order,
    channel_axis,
    channels_first,
    in_order,
)
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


@operator("caffe2", "SpatialBN")
def spatial_bn(
    x: Value,
    scale: Value,
    bias: Value,
    running_mean: Value,
    running_variance: Value,
    sums: Value | None = None,
    sums_of_squares: Value | None = None,
    *,
    is_test: bool = False,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    order: Order = "NCHW",
    num_batches: int = 1,
) -> list[Value]:
    """Standardises each channel, by the running moments in a test and else by the batch's.

    Training also returns the new running mean and unbiased variance, then the batch's mean and
    1 / deviation. With `num_batches` above 1, the moments come from sums over all those batches.
    """
    axis, dtype = p.axis_of(x, channel_axis(order)), p.floating(x).dtype
    if is_test or x.size == 0:  # An empty batch has no moments to learn from.
        running = running_mean, running_variance
        y = norms.batch_norm_inference(x, scale, bias, *running, epsilon, axis)
        zeros = p.full(scale.shape, 0, dtype)
        return [y] if is_test else [y, *running, zeros, zeros]

    count = max(1, num_batches) * x.size // x.shape[axis]
    if num_batches <= 1:
        mean, variance = norms.batch_moments(x, axis)
    elif sums is None or sums_of_squares is None:
        raise GraphError(f"num_batches={num_batches} needs the inputs sums and sums_of_squares")
    else:
        require_shape(sums_of_squares, sums.shape, "the sums of squares")
        mean = p.widened(sums) / count
        variance = p.widened(sums_of_squares) / count - mean * mean
    return [
        norms.batch_norm_training(x, scale, bias, mean, variance, epsilon, axis),
        norms.running_average(running_mean, mean, momentum),
        norms.running_average(running_variance, variance * (count / max(1, count - 1)), momentum),
        mean.astype(dtype),
        norms.inverse_deviation(variance, epsilon).astype(dtype),
    ]


@operator("caffe2", "GroupNorm")
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    group: int = 32,
    epsilon: float = 1e-5,
    order: Order = "NCHW",
) -> list[Value]:
    """Standardises each sample's groups of channels; also returns their mean and 1 / deviation."""
    y, *statistics = norms.group_norm(channels_first(x, order), scale, bias, group, epsilon)
    return [in_order(y, order), *(statistic.astype(y.dtype) for statistic in statistics)]


@operator("caffe2", "InstanceNorm")
def instance_norm(
    x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5, order: Order = "NCHW"
) -> list[Value]:
    """Standardises each channel of each sample; also returns their mean and 1 / deviation."""
    channels = norms.channel_count(channels_first(x, order))
    return group_norm(x, scale, bias, group=max(1, channels), epsilon=epsilon, order=order)


@operator("caffe2", "LayerNorm")
def layer_norm(
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    axis: int = 1,
    epsilon: float = 1e-5,
    elementwise_affine: bool = False,
) -> list[Value]:
    """Standardises over the axes from `axis` on; also returns the mean and the deviation."""
    axis = p.axis_of(x, axis)
    width = math.prod(x.shape[axis:])
    rows = x.reshape(*x.shape[:axis], width)
    mean, variance = reductions.moments(rows, -1)
    y = norms.standardize(rows, mean, variance, epsilon)
    if elementwise_affine:
        if scale is None or bias is None:
            raise GraphError("elementwise_affine needs the inputs scale and bias")
        if not scale.size == bias.size == width:
            raise ShapeError(f"{scale} and {bias} must each have {width} elements, for {x}")
        y = y * scale.reshape(width) + bias.reshape(width)
    results = p.reshape(y, x.shape), mean, p.sqrt(variance + epsilon)
    return [result.astype(p.floating(x).dtype) for result in results]


@operator("caffe2", "LRN")
def lrn(
    x: Value,
    *,
    size: int,
    alpha: float = 0.0,
    beta: float = 0.0,
    bias: float = 1.0,
    order: Order = "NCHW",
) -> list[Value]:
    """`x / scale ** beta`, and `scale`: `bias` + `alpha` times `size` channels' mean square."""
    if size % 2 == 0:
        raise InvalidArgumentError(f"size must be odd, not {size}")
    results = norms.local_response_norm(channels_first(x, order), size, alpha, beta, bias)
    return [in_order(result, order) for result in results]


@operator("caffe2", "AffineChannel")
def affine_channel(
    x: Value, scale: Value, bias: Value, *, order: Order = "NCHW", is_learnable: bool = False
) -> Value:
    """`x * scale + bias` for each channel. Those two have gradients only if `is_learnable`."""
    scale, bias = (norms.per_channel(v, x, channel_axis(order)) for v in (scale, bias))
    if not is_learnable:
        scale, bias = p.stop_gradient(scale), p.stop_gradient(bias)
    return (p.widened(x) * scale + bias).astype(p.floating(x).dtype)
