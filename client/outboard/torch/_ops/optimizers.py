"""The steps of optimizers with `fused=True`. The server fuses them as it does any other operators.

Rates and other settings reach each operator as its scalars, so a change of them costs nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from outboard.torch._ops.lowering import Tensor, aten, performs, widened

# A rule maps a parameter, its gradient and its state to the next parameter and state.
_Rule = Callable[..., tuple[Tensor, ...]]


def _step(
    rule: _Rule,
    parameters: list[Tensor],
    gradients: list[Tensor],
    *states: list[Tensor],
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    **settings: Any,
) -> None:
    """Apply a rule to each parameter. A list of states that these settings do not need is empty."""
    for parameter, gradient, *state in zip(
        parameters, gradients, *filter(None, states), strict=True
    ):
        if grad_scale is not None:
            _assign(gradient, gradient / grad_scale, found_inf)
        operands = (parameter, -gradient if maximize else gradient, *state)
        results = rule(*(x.to(widened(x.dtype)) for x in operands), **settings)
        for target, result in zip((parameter, *state), results, strict=False):
            _assign(target, result, found_inf)


def _assign(target: Tensor, result: Tensor, found_inf: Tensor | None) -> None:
    target.copy_(result if found_inf is None else torch.where(found_inf != 0, target, result))


def _decayed(gradient: Tensor, parameter: Tensor, weight_decay: float) -> Tensor:
    return gradient.add(parameter, alpha=weight_decay) if weight_decay else gradient


def _sgd(
    parameter: Tensor,
    gradient: Tensor,
    velocity: Tensor | None = None,
    *,
    lr: Any,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
) -> tuple[Tensor, ...]:
    gradient = _decayed(gradient, parameter, weight_decay)
    if velocity is None:
        return (parameter - lr * gradient,)
    velocity = gradient if is_first_step else momentum * velocity + (1 - dampening) * gradient
    return parameter - lr * (gradient + momentum * velocity if nesterov else velocity), velocity


def _adam(
    parameter: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    *rest: Tensor,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    is_decoupled: bool = False,
) -> tuple[Tensor, ...]:
    if is_decoupled:
        parameter = parameter * (1 - lr * weight_decay)
    else:
        gradient = _decayed(gradient, parameter, weight_decay)
    mean, square = mean.lerp(gradient, 1 - beta1), square.lerp(gradient * gradient, 1 - beta2)
    squares = (square, rest[0].maximum(square)) if amsgrad else (square,)
    count = rest[-1].double()
    spread = squares[-1].sqrt() / (1 - beta2**count).sqrt() + eps
    return parameter - lr / (1 - beta1**count) * mean / spread, mean, *squares


def _adagrad(
    parameter: Tensor,
    gradient: Tensor,
    squares: Tensor,
    count: Tensor,
    *,
    lr: Any,
    lr_decay: float,
    weight_decay: float,
    eps: float,
) -> tuple[Tensor, ...]:
    gradient = _decayed(gradient, parameter, weight_decay)
    squares = squares + gradient * gradient
    rate = lr / (1 + (count.double() - 1) * lr_decay)
    return parameter - rate * gradient / (squares.sqrt() + eps), squares


performs(aten._fused_sgd_)(functools.partial(_step, _sgd))
performs(aten._fused_adam_)(functools.partial(_step, _adam))
performs(aten._fused_adamw_)(functools.partial(_step, _adam, is_decoupled=True))
performs(aten._fused_adagrad_)(functools.partial(_step, _adagrad))
