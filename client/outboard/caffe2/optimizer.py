"""Adds the update of its parameters to a model that has its gradient operators.

Each `build_` function takes its optimizer's arguments and those of the learning-rate policy, and
also `max_gradient_norm`, `allow_lr_injection` and `parameters` (by default, all of the model's).
"""

import contextlib
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from outboard.caffe2 import core, workspace
from outboard.caffe2._update_rules import (
    AdadeltaOptimizer,
    AdagradOptimizer,
    AdamOptimizer,
    AuxOptimizerParams,
    Optimizer,
    RmsPropOptimizer,
    SgdOptimizer,
    WeightDecayBuilder,
)
from outboard.caffe2.initializers import ParameterInfo
from outboard.caffe2.model_helper import Blob, ModelHelper
from outboard_protocol.errors import InvalidArgumentError

__all__ = [
    "AdadeltaOptimizer", "AdagradOptimizer", "AdamOptimizer", "AuxOptimizerParams", "Optimizer",
    "RmsPropOptimizer", "SgdOptimizer", "WeightDecayBuilder",
    "add_weight_decay", "build_adadelta", "build_adagrad", "build_adam", "build_rms_prop",
    "build_sgd", "get_lr_injection", "set_lr_injection",
]  # fmt: skip

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)
_LR_INJECTION = "lr_injection"


def build_sgd(model: ModelHelper, base_learning_rate: float, **kwargs: Any) -> SgdOptimizer:
    """Add gradient descent to the model. Its momentum is Nesterov's unless `nesterov=False`."""
    return _build(SgdOptimizer, model, base_learning_rate, **kwargs)


def build_adagrad(model: ModelHelper, base_learning_rate: float, **kwargs: Any) -> AdagradOptimizer:
    """Add Adagrad to the model."""
    return _build(AdagradOptimizer, model, base_learning_rate, **kwargs)


def build_adadelta(
    model: ModelHelper, base_learning_rate: float, **kwargs: Any
) -> AdadeltaOptimizer:
    """Add Adadelta to the model."""
    return _build(AdadeltaOptimizer, model, base_learning_rate, **kwargs)


def build_adam(model: ModelHelper, base_learning_rate: float, **kwargs: Any) -> AdamOptimizer:
    """Add Adam to the model."""
    return _build(AdamOptimizer, model, base_learning_rate, **kwargs)


def build_rms_prop(
    model: ModelHelper, base_learning_rate: float, **kwargs: Any
) -> RmsPropOptimizer:
    """Add RMSProp to the model."""
    return _build(RmsPropOptimizer, model, base_learning_rate, **kwargs)


def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Decay the weights and not the biases. Call it before the `build_` function."""
    weights = set(map(str, model.weights))
    infos = [info for info in model.GetOptimizationParamInfo() if str(info.blob) in weights]
    with _device_scope(model):
        decay = WeightDecayBuilder(weight_decay)
        for info in infos:
            decay(model.net, model.param_init_net, info)


def get_lr_injection() -> float:
    """Return the factor on the learning rate of a model built with `allow_lr_injection`."""
    return workspace.FetchBlob(_LR_INJECTION).item()


def set_lr_injection(lr_injection_value: float) -> None:
    """Set the factor on the learning rate of a model built with `allow_lr_injection`."""
    workspace.FeedBlob(_LR_INJECTION, np.array([lr_injection_value], np.float32))


def _build(
    kind: type[_Optimizer],
    model: ModelHelper,
    rate: float,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    parameters: Iterable[Blob] | None = None,
    **kwargs: Any,
) -> _Optimizer:
    model.Validate()
    optimizer, infos = kind(rate, **kwargs), model.GetOptimizationParamInfo(parameters)
    if rate == 0 or not infos:
        return optimizer
    with _device_scope(model):
        factor = None
        if max_gradient_norm is not None:
            factor = _clipping_factor(model.net, infos, max_gradient_norm)
        if allow_lr_injection:
            blob = core.BlobReference(_LR_INJECTION)
            injection = model.param_init_net.ConstantFill([], blob, shape=[1], value=1.0)
            factor = injection if factor is None else model.net.Mul([factor, injection])
        optimizer.add_lr_multiplier(factor)
        for info in infos:
            optimizer(model.net, model.param_init_net, info)
    return optimizer


def _clipping_factor(net: core.Net, infos: list[ParameterInfo], limit: float) -> core.BlobReference:
    """Return min(1, limit / the norm of all gradients). As in Caffe2, it scales the rate."""
    if not limit > 0:
        raise InvalidArgumentError(f"max_gradient_norm must be positive, not {limit}")
    with core.NameScope("norm_clipped_grad_update"):
        squares = net.Sum([net.SumSqrElements(info.grad, wide=1) for info in infos])
        norm = net.Sqrt(squares, "global_norm")
        clip = net.ConstantFill([], "clip_norm", shape=[], value=float(limit))
        return net.Div([clip, net.Max([norm, clip], "max_norm")], "norm_ratio")


def _device_scope(model: ModelHelper) -> contextlib.AbstractContextManager[Any]:
    """Return the scope of the model's device, if it names one, so that the update stays on it."""
    ops = [op for op in model.Proto().op if not op.is_gradient_op]
    devices = {(op.device_option.device_type, op.device_option.device_id) for op in ops}
    if len(devices) == 1 and all(op.HasField("device_option") for op in ops):
        return core.DeviceScope(ops[0].device_option)
    return contextlib.nullcontext()
