"""The helpers of `brew` that make parameters. Each is named after the layer's output."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from outboard.caffe2._helper_scope import helper
from outboard.caffe2.core import BlobReference
from outboard.caffe2.initializers import ExternalInitializer, Fill, Initializer, ParameterTags
from outboard.caffe2.model_helper import Blob, ModelHelper
from outboard_protocol.errors import InvalidArgumentError, ShapeError

# An initializer class is called with a fill operator's name and arguments, like `Initializer`.
InitializerClass = Callable[..., Initializer]

_WEIGHT, _BIAS, _COMPUTED = ParameterTags.WEIGHT, ParameterTags.BIAS, ParameterTags.COMPUTED_PARAM
_XAVIER: Fill = ("XavierFill", {})


@helper
def fc(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    WeightInitializer: InitializerClass | None = None,
    BiasInitializer: InitializerClass | None = None,
    freeze_bias: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """Add a fully connected layer, with parameters `_w` and `_b`."""
    out = blob_out or model.net.NextName()
    shape, bias_tag = [dim_out, dim_in], _COMPUTED if freeze_bias else _BIAS
    w = _param(model, out + "_w", shape, _WEIGHT, weight_init or _XAVIER, WeightInitializer)
    b = _param(model, out + "_b", [dim_out], bias_tag, bias_init or _constant(0), BiasInitializer)
    return model.net.FC([blob_in, w, b], out, **kwargs)


@helper
def conv(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    kernel: int | Sequence[int],
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    WeightInitializer: InitializerClass | None = None,
    BiasInitializer: InitializerClass | None = None,
    group: int = 1,
    transform_inputs: Callable[[ModelHelper, Blob, list[Blob]], None] | None = None,
    order: str = "NCHW",
    no_bias: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """Add a convolution, with parameters `_w` and `_b`. A single `kernel` means a 2-D square."""
    if group < 1 or dim_in % group or dim_out % group:
        raise ShapeError(f"{group} groups do not divide {dim_in} and {dim_out} channels")
    out = blob_out or model.net.NextName()
    window, sizes = _kernel(kernel)
    shape = _filter_shape(dim_out, dim_in // group, window, order)
    w = _param(model, out + "_w", shape, _WEIGHT, weight_init or _XAVIER, WeightInitializer)
    inputs = [blob_in, w]
    if not no_bias:
        fill = bias_init or _constant(0)
        inputs.append(_param(model, out + "_b", [dim_out], _BIAS, fill, BiasInitializer))
    if transform_inputs:
        transform_inputs(model, out, inputs)
    groups = {"group": group} if group != 1 else {}
    return model.net.Conv(inputs, out, order=order, **sizes, **groups, **kwargs)


@helper
def conv_nd(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    kernel: int | Sequence[int],
    *args: Any,
    order: str = "NCHW",
    **kwargs: Any,
) -> BlobReference:
    """Add a convolution like `conv`, with as many dimensions as `kernel` has numbers."""
    window = kernel if isinstance(kernel, Sequence) else [kernel]
    return _conv(model, blob_in, blob_out, dim_in, dim_out, window, *args, order=order, **kwargs)


@helper
def group_conv(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    kernel: int | Sequence[int],
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    group: int = 1,
    order: str = "NCHW",
    **kwargs: Any,
) -> BlobReference:
    """Add a convolution like `conv`, with `group` as the next argument after the fills."""
    layer = (model, blob_in, blob_out, dim_in, dim_out, kernel, weight_init, bias_init)
    return _conv(*layer, group=group, order=order, **kwargs)


@helper
def conv_transpose(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    kernel: int | Sequence[int],
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    order: str = "NCHW",
    **kwargs: Any,
) -> BlobReference:
    """Add a transposed convolution, with parameters `_w` and `_b`."""
    out = blob_out or model.net.NextName()
    window, sizes = _kernel(kernel)
    shape = _filter_shape(dim_in, dim_out // kwargs.get("group", 1), window, order)
    w = _param(model, out + "_w", shape, _WEIGHT, weight_init or _XAVIER)
    b = _param(model, out + "_b", [dim_out], _BIAS, bias_init or _constant(0))
    return model.net.ConvTranspose([blob_in, w, b], out, order=order, **sizes, **kwargs)


@helper
def spatial_bn(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    ScaleInitializer: InitializerClass | None = None,
    BiasInitializer: InitializerClass | None = None,
    RunningMeanInitializer: InitializerClass | None = None,
    RunningVarianceInitializer: InitializerClass | None = None,
    order: str = "NCHW",
    is_test: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """Add batch normalisation: scale `_s`, bias `_b`, running mean `_rm` and variance `_riv`."""
    out, shape = blob_out or model.net.NextName(), [dim_in]
    scale = _param(model, out + "_s", shape, _WEIGHT, _constant(init_scale), ScaleInitializer)
    bias = _param(model, out + "_b", shape, _BIAS, _constant(init_bias), BiasInitializer)
    running = [
        _param(model, out + "_rm", shape, _COMPUTED, _constant(0), RunningMeanInitializer),
        _param(model, out + "_riv", shape, _COMPUTED, _constant(1), RunningVarianceInitializer),
    ]
    inputs = [blob_in, scale, bias, *running]
    if is_test:
        return model.net.SpatialBN(inputs, out, order=order, is_test=1, **kwargs)
    outputs = [out, *running, out + "_sm", out + "_siv"]
    return model.net.SpatialBN(inputs, outputs, order=order, is_test=0, **kwargs)[0]


@helper
def spatial_gn(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    order: str = "NCHW",
    **kwargs: Any,
) -> BlobReference:
    """Add group normalisation, with parameters `_s` and `_b`. Pass `group` as a keyword."""
    out = blob_out or model.net.NextName()
    scale = _param(model, out + "_s", [dim_in], _WEIGHT, _constant(init_scale))
    bias = _param(model, out + "_b", [dim_in], _BIAS, _constant(init_bias))
    outputs = [out, out + "_mean", out + "_std"]
    return model.net.GroupNorm([blob_in, scale, bias], outputs, order=order, **kwargs)[0]


@helper
def instance_norm(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    order: str = "NCHW",
    **kwargs: Any,
) -> BlobReference:
    """Add instance normalisation, with parameters `_s` and `_b`."""
    out = blob_out or model.net.NextName()
    scale = _param(model, out + "_s", [dim_in], _WEIGHT, _constant(1))
    bias = _param(model, out + "_b", [dim_in], _BIAS, _constant(0))
    outputs = [out, out + "_sm", out + "_siv"]
    return model.net.InstanceNorm([blob_in, scale, bias], outputs, order=order, **kwargs)[0]


@helper
def layer_norm(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob,
    dim_in: int | Sequence[int],
    axis: int = 1,
    epsilon: float = 1e-4,
    initial_scale: float = 1.0,
    initial_bias: float = 0.0,
) -> tuple[BlobReference, BlobReference, BlobReference]:
    """Add layer normalisation, with `_scale` and `_bias`. Return the result, mean and deviation."""
    shape = list(dim_in) if isinstance(dim_in, Sequence) else [dim_in]
    scale = _param(model, blob_out + "_scale", shape, _WEIGHT, _constant(initial_scale))
    bias = _param(model, blob_out + "_bias", shape, _BIAS, _constant(initial_bias))
    outputs = [blob_out, blob_out + "_mean", blob_out + "_std"]
    return model.net.LayerNorm(
        [blob_in, scale, bias], outputs, axis=axis, epsilon=epsilon, elementwise_affine=True
    )


@helper
def prelu(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob,
    num_channels: int = 1,
    slope_init: Fill | None = None,
    order: str = "NCHW",
    **kwargs: Any,
) -> BlobReference:
    """Add a rectifier whose negative side has the parameter `_slope`."""
    slope = _param(model, blob_out + "_slope", [num_channels], None, slope_init or _constant(0.25))
    return model.net.PRelu([blob_in, slope], blob_out, order=order, **kwargs)


# This is `conv` without the defaults that `arg_scope` sets for it.
_conv = inspect.unwrap(conv)


def _param(
    model: ModelHelper,
    name: Blob,
    shape: Sequence[int],
    tag: str | None,
    fill: Fill,
    initializer_class: InitializerClass | None = None,
) -> BlobReference:
    if not model.init_params:
        return model.create_param(name, shape, ExternalInitializer(), tag)
    operator_name, arguments = fill
    initializer = (initializer_class or Initializer)(operator_name, **arguments)
    return model.create_param(name, shape, initializer, tag)


def _constant(value: float) -> Fill:
    return "ConstantFill", {"value": float(value)}


def _kernel(kernel: int | Sequence[int]) -> tuple[list[int], dict[str, Any]]:
    """Return the window's sizes, and the operator's argument that states them."""
    if isinstance(kernel, Sequence):
        return list(kernel), {"kernels": list(kernel)}
    return [kernel, kernel], {"kernel": kernel}


def _filter_shape(filters: int, channels: int, window: list[int], order: str) -> list[int]:
    if order not in ("NCHW", "NHWC"):
        raise InvalidArgumentError(f"order must be 'NCHW' or 'NHWC', not {order!r}")
    return [filters, channels, *window] if order == "NCHW" else [filters, *window, channels]
