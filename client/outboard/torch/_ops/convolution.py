"""Convolutions, plain and transposed, of any rank."""

from typing import Any

from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import Tensor, aten, gradients, lowers, node, refuse_unless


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
    dtypes = [each.dtype for each in (x, weight, bias) if each is not None]
    need = f"input, weight and bias of the same dtype, not {dtypes}"
    refuse_unless(len(set(dtypes)) == 1, "convolution", need)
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
