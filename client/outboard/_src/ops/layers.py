"""The operations of neural networks. Images are (batch, channels, *space), with 1 to 3 axes."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from outboard._src.ops.arguments import Ints, TensorLike, integer, integers, invalid
from outboard._src.tensor import Tensor, apply, apply_many, operation

__all__ = [
    "matmul", "conv", "max_pool", "avg_pool", "softmax", "log_softmax", "cross_entropy",
    "layer_norm", "rms_norm", "batch_norm", "binary_cross_entropy", "conv_transpose", "group_norm",
]  # fmt: skip

Padding: TypeAlias = int | Sequence[int | tuple[int, int]] | Literal["same", "valid"]


def matmul(a: TensorLike, b: TensorLike, /) -> Tensor:
    """Return the matrix product `a @ b`."""
    return apply("MatMul", a, b)


def _window(x: TensorLike, padding: Padding, **per_axis: Ints) -> dict[str, Any]:
    """Return ONNX's attributes for a sliding window. One number stands for every spatial axis."""
    rank = max(0, apply("Identity", x).ndim - 2)

    def spread(values: list[Any]) -> list[Any]:
        return values * rank if len(values) == 1 else values

    settings: dict[str, Any] = {name: spread(integers(v, name)) for name, v in per_axis.items()}
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise invalid(f"padding must be 'same', 'valid' or widths, not {padding!r:.80}")
        return settings | {"auto_pad": "SAME_UPPER" if padding == "same" else "VALID"}
    widths = spread(list(padding) if isinstance(padding, Sequence) else [padding])
    pairs = [integers(width, "padding") for width in widths]
    if any(len(pair) not in (1, 2) for pair in pairs):
        raise invalid(f"padding must be a width or a (before, after) pair per axis, not {padding}")
    return settings | {"pads": [pair[0] for pair in pairs] + [pair[-1] for pair in pairs]}


@operation
def conv(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve (cross-correlate) `x` with a weight of (filters, channels / groups, *window)."""
    window = _window(x, padding, strides=stride, dilations=dilation)
    return apply("Conv", x, weight, bias, group=groups, **window)


@operation
def conv_transpose(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    output_padding: Ints = 0,
) -> Tensor:
    """Apply the adjoint of `conv`, with a weight of (channels, filters / groups, *window).

    `padding` crops the result, and `output_padding` lengthens it at the far end.
    """
    window = _window(x, padding, strides=stride, dilations=dilation, output_padding=output_padding)
    return apply("ConvTranspose", x, weight, bias, group=groups, **window)


def max_pool(
    x: TensorLike,
    size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    *,
    ceil_mode: bool = False,
) -> Tensor:
    """Return the maximum of each window. The stride is the window's size unless given."""
    strides = size if stride is None else stride
    window = _window(x, padding, kernel_shape=size, strides=strides, dilations=dilation)
    return apply("MaxPool", x, ceil_mode=ceil_mode, **window)


def avg_pool(
    x: TensorLike,
    size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Return the mean of each window. The stride is the window's size unless given."""
    window = _window(x, padding, kernel_shape=size, strides=size if stride is None else stride)
    return apply(
        "AveragePool", x, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **window
    )


def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """Return `exp(x)`, scaled to sum to 1 along an axis."""
    return apply("Softmax", x, axis=axis)


def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """Return the logarithm of `softmax`, without underflow."""
    return apply("LogSoftmax", x, axis=axis)


def cross_entropy(
    logits: TensorLike,
    labels: TensorLike,
    *,
    axis: int = -1,
    weight: TensorLike = None,
    ignore_index: int | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: TensorLike = 0.0,
) -> Tensor:
    """Return the cross-entropy loss of unnormalised scores, with the classes along `axis`.

    Labels are integers, one for each row, or probabilities in the shape of the scores.
    `label_smoothing` is the share of each label that is spread evenly over all classes.
    """
    is_sharp = isinstance(label_smoothing, int | float) and label_smoothing == 0
    return apply(
        "outboard.CrossEntropy",
        logits,
        labels,
        weight,
        None if is_sharp else label_smoothing,
        axis=integer(axis, "the axis"),
        ignore_index=ignore_index,
        reduction=reduction,
    )


def binary_cross_entropy(
    logits: TensorLike, targets: TensorLike, *, reduction: Literal["mean", "sum", "none"] = "mean"
) -> Tensor:
    """Return the sigmoid cross-entropy loss, for bools or probabilities of the logits' shape."""
    return apply("outboard.BinaryCrossEntropy", logits, targets, reduction=reduction)


def layer_norm(
    x: TensorLike,
    weight: TensorLike = None,
    bias: TensorLike = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise over the axes from `axis` on, then scale and shift."""
    return apply("LayerNormalization", x, weight, bias, axis=axis, epsilon=eps)


def rms_norm(
    x: TensorLike, weight: TensorLike = None, *, axis: int = -1, eps: float = 1e-5
) -> Tensor:
    """Divide by the root mean square over the axes from `axis` on, then scale."""
    return apply("RMSNormalization", x, weight, axis=axis, epsilon=eps)


def group_norm(
    x: TensorLike, groups: int, weight: TensorLike, bias: TensorLike, *, eps: float = 1e-5
) -> Tensor:
    """Standardise each sample's groups of channels, then scale and shift each channel."""
    return apply("GroupNormalization", x, weight, bias, num_groups=groups, epsilon=eps)


def batch_norm(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike,
    running_mean: TensorLike,
    running_var: TensorLike,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    """Standardise each channel. Return the result, and the running mean and variance to keep.

    Training uses the batch's mean and biased variance, and moves the running ones towards them
    by `momentum`.
    """
    operands = (x, weight, bias, running_mean, running_var)
    settings = {"training_mode": training, "momentum": 1 - momentum, "epsilon": eps}
    y, mean, variance = apply_many("BatchNormalization", 3, *operands, **settings)
    return y, mean, variance
