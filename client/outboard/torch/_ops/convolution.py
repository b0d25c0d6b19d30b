"""Convolutions, plain and transposed, of any rank."""

from typing import Any

from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import Tensor, aten, gradients, lowers, node


def per_axis(setting: list[int], rank: int) -> list[int]:
    """Return a window's setting for each spatial axis. PyTorch lets one number stand for all."""
    return list(setting) * rank if len(setting) == 1 else list(setting)


@lowers(aten.convolution.default, aten._convolution.default)
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_: bool,
) -> Value:
    for parameter in (weight, bias):
        if parameter is not None and parameter.dtype != x.dtype:
            raise RuntimeError(
                f"convolution: the input's type ({x.dtype}) and that of the weight and bias "
                f"({parameter.dtype}) should be the same"
            )
    rank = weight.ndim - 2
    settings: dict[str, Any] = {
        "strides": per_axis(stride, rank),
        "pads": per_axis(padding, rank) * 2,
        "dilations": per_axis(dilation, rank),
        "group": groups,
    }
    if transposed:
        settings["output_padding"] = per_axis(output_padding, rank)
    return node("onnx.ConvTranspose" if transposed else "onnx.Conv", x, weight, bias, **settings)


@lowers(aten.convolution_backward.default)
def convolve_backward(
    seed: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any
) -> list[Value | Tensor | None]:
    *settings, wanted = rest
    found = gradients(lambda x, weight: convolve(x, weight, None, *settings), [x, weight], seed)
    of_bias = seed.sum([0, *range(2, seed.ndim)])
    return [
        y if is_wanted else None for y, is_wanted in zip([*found, of_bias], wanted, strict=True)
    ]
