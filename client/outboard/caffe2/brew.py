"""Helpers that add a layer to a `ModelHelper`: its operator, and its parameters if it has any."""

from collections.abc import Sequence
from typing import Any

from outboard.caffe2 import optimizer
from outboard.caffe2._brew_layers import (
    conv,
    conv_nd,
    conv_transpose,
    fc,
    group_conv,
    instance_norm,
    layer_norm,
    prelu,
    spatial_bn,
    spatial_gn,
)
from outboard.caffe2._helper_scope import Helper, arg_scope, helper, with_defaults
from outboard.caffe2.core import BlobReference, DataType
from outboard.caffe2.model_helper import Blob, ModelHelper
from outboard_protocol.errors import InvalidArgumentError

__all__ = [
    "Register", "arg_scope", "has_helper",
    "conv", "conv_nd", "conv_transpose", "fc", "group_conv",
    "instance_norm", "layer_norm", "lrn", "spatial_bn", "spatial_gn",
    "average_pool", "max_pool",
    "dropout", "prelu", "relu", "softmax", "tanh",
    "batch_mat_mul", "concat", "depth_concat", "mat_mul", "sub", "sum", "transpose",
    "accuracy", "add_weight_decay", "iter",
]  # fmt: skip

_registered: dict[str, Helper] = {}


def Register(function: Helper) -> None:
    """Make `function(model, ...)` a helper, as `brew.<its name>`."""
    if function.__name__ in _registered or function.__name__ in globals():
        raise AttributeError(f"brew already has a {function.__name__!r}; choose another name")
    _registered[function.__name__] = with_defaults(function)


def has_helper(function: Helper | str) -> bool:
    """Return whether `brew` has a helper of this name, built in or registered."""
    name = function if isinstance(function, str) else function.__name__
    return name in _registered or name in __all__


def __getattr__(name: str) -> Helper:
    if name not in _registered:
        raise AttributeError(f"brew has no helper {name!r}; brew.Register adds one")
    return _registered[name]


def _plain(name: str, operator_type: str) -> Helper:
    def add(
        model: ModelHelper, blob_in: Any, blob_out: Blob | None = None, **kwargs: Any
    ) -> BlobReference:
        return getattr(model.net, operator_type)(blob_in, blob_out, **kwargs)

    add.__name__ = add.__qualname__ = name
    add.__doc__ = f"Add a {operator_type} operator."
    return helper(add)


accuracy = _plain("accuracy", "Accuracy")
batch_mat_mul = _plain("batch_mat_mul", "BatchMatMul")
mat_mul = _plain("mat_mul", "MatMul")
relu = _plain("relu", "Relu")
softmax = _plain("softmax", "Softmax")
sub = _plain("sub", "Sub")
sum = _plain("sum", "Sum")
tanh = _plain("tanh", "Tanh")
transpose = _plain("transpose", "Transpose")


@helper
def max_pool(
    model: ModelHelper, blob_in: Blob, blob_out: Blob, *, order: str = "NCHW", **kwargs: Any
) -> BlobReference:
    """Add a MaxPool operator."""
    return model.net.MaxPool(blob_in, blob_out, order=order, **kwargs)


@helper
def average_pool(
    model: ModelHelper, blob_in: Blob, blob_out: Blob, *, order: str = "NCHW", **kwargs: Any
) -> BlobReference:
    """Add an AveragePool operator."""
    return model.net.AveragePool(blob_in, blob_out, order=order, **kwargs)


@helper
def lrn(
    model: ModelHelper, blob_in: Blob, blob_out: Blob, order: str = "NCHW", **kwargs: Any
) -> BlobReference:
    """Add local response normalisation."""
    outputs = [blob_out, "_" + blob_out + "_scale"]
    return model.net.LRN(blob_in, outputs, order=order, **kwargs)[0]


@helper
def dropout(
    model: ModelHelper, blob_in: Blob, blob_out: Blob, *, is_test: bool | None = None, **kwargs: Any
) -> BlobReference:
    """Add a Dropout operator. `is_test` is required, and if true passes the input unchanged."""
    if is_test is None:
        raise InvalidArgumentError("brew.dropout needs is_test: False to drop, True to pass all")
    outputs = [blob_out, "_" + blob_out + "_mask"]
    return model.net.Dropout(blob_in, outputs, is_test=int(is_test), **kwargs)[0]


@helper
def concat(
    model: ModelHelper,
    blobs_in: Sequence[Blob],
    blob_out: Blob,
    *,
    order: str = "NCHW",
    **kwargs: Any,
) -> BlobReference:
    """Join along `axis` if it is given, and otherwise along the channels."""
    where = {} if "axis" in kwargs else {"order": order}
    outputs = [blob_out, "_" + blob_out + "_concat_dims"]
    return model.net.Concat(blobs_in, outputs, **where, **kwargs)[0]


depth_concat = concat


@helper
def iter(model: ModelHelper, blob_out: Blob, **kwargs: Any) -> BlobReference:
    """Add a counter of the net's runs."""
    model.param_init_net.ConstantFill(
        [], blob_out, shape=[1], value=0, dtype=DataType.INT64, **kwargs
    )
    return model.net.Iter(blob_out, blob_out, **kwargs)


@helper
def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Add `weight_decay * w` to the gradient of each weight, and of no bias."""
    if weight_decay > 0:
        optimizer.add_weight_decay(model, weight_decay)
