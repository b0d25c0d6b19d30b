"""LearningRate and its policies.

A policy maps the iteration, a float64 that stays on the device, to a multiple of the base rate.
Its keyword parameters are the operator's attributes.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from outboard_kernels.dtypes import FLOAT32, FLOAT64
from outboard_protocol.errors import GraphError, InvalidArgumentError, quoted, suggestion
from outboard_server.compiler import primitives as p
from outboard_server.compiler.operators.caffe2.optimizers import iteration_of
from outboard_server.compiler.operators.registry import (
    Ints,
    checked_attribute,
    operator,
    unknown_attribute,
)
from outboard_server.compiler.primitives import Operand, Value

_OF_SUB_POLICY = re.compile(r"sub_policy_([0-9]{1,6})_(.+)")


def _switch(i: Value, at: int, before: Operand, after: Operand) -> Value:
    return p.where(i < at, p.as_value(before).astype(FLOAT64), after)


def _positive(name: str, count: int) -> int:
    if count <= 0:
        raise InvalidArgumentError(f"this policy needs {name} above 0, and got {count}")
    return count


def _fixed(i: Value) -> Value:
    return p.constant(1, FLOAT64)


def _alter(
    i: Value, *, active_period: int = -1, inactive_period: int = -1, active_first: bool = True
) -> Value:
    if min(active_period, inactive_period) < 0:
        raise InvalidArgumentError("this policy needs an active_period and an inactive_period")
    phase = i % _positive("the sum of the periods", active_period + inactive_period)
    return (phase < active_period if active_first else phase >= inactive_period).astype(FLOAT64)


def _step(i: Value, *, stepsize: int = 0, gamma: float = 0.0) -> Value:
    return gamma ** (i // _positive("stepsize", stepsize))


def _exp(i: Value, *, gamma: float = 0.0) -> Value:
    return gamma**i


def _inv(i: Value, *, gamma: float = 0.0, power: float = 0.0) -> Value:
    return (1 + gamma * i) ** -power


def _poly(i: Value, *, max_iter: int = -1, power: float = 0.0) -> Value:
    return (1 - i / _positive("max_iter", max_iter)) ** power


def _gate(
    i: Value, *, num_iter: int = 0, multiplier_1: float = 1.0, multiplier_2: float = 1.0
) -> Value:
    return _switch(i, num_iter, multiplier_1, multiplier_2)


def _slope(
    i: Value,
    *,
    num_iter_1: int = 0,
    num_iter_2: int = 0,
    multiplier_1: float = 0.0,
    multiplier_2: float = 0.0,
) -> Value:
    progress = (i - num_iter_1) / _positive("num_iter_2 - num_iter_1", num_iter_2 - num_iter_1)
    line = multiplier_1 + progress * (multiplier_2 - multiplier_1)
    return _switch(i, num_iter_1, multiplier_1, p.maximum(line, multiplier_2))


def _linear_warmup(i: Value, *, num_iter: int = 0, start_multiplier: float = 0.0) -> Value:
    return _switch(i, num_iter, start_multiplier + (1 - start_multiplier) * i / num_iter, 1)


def _constant_warmup(i: Value, *, num_iter: int = 0, multiplier: float = 0.5) -> Value:
    return _switch(i, num_iter, multiplier, 1)


def _piece_warmup(
    i: Value, *, n1: int = 0, n2: int = 0, m1: float = 0.5, m2: float = 0.5, m3: float = 0.5
) -> Value:
    return _switch(i, n1, m1, _switch(i, n2, m2, m3))


def _hill(
    i: Value,
    *,
    num_iter: int = 0,
    start_multiplier: float = 0.0,
    gamma: float = 0.0,
    power: float = 0.0,
    end_multiplier: float = 0.0,
) -> Value:
    up = _linear_warmup(i, num_iter=num_iter, start_multiplier=start_multiplier)
    down = p.maximum(_inv(i - num_iter, gamma=gamma, power=power), end_multiplier)
    return _switch(i, num_iter, up, down)


def _cyclical(
    i: Value, *, base_lr: float, max_lr: float = 0.005, stepsize: int = 0, decay: float = 1.0
) -> Value:
    if base_lr == 0:
        raise InvalidArgumentError("this policy needs a base_lr other than 0")
    cycle = i // (2.0 * _positive("stepsize", stepsize))
    height = 1 - abs(i / stepsize - 2 * cycle - 1)
    return 1 + (abs(max_lr / base_lr) - 1) * height * decay**cycle


def _cosine(
    i: Value,
    *,
    min_lr: float = 0.1,
    max_lr: float = 0.5,
    period: int = 50,
    t_mult: float = 1.0,
    lr_shrink: float = 0.99,
) -> Value:
    periods = i / _positive("period", period)
    if t_mult == 1:
        cycle, phase = p.floor(periods), periods % 1
    elif t_mult > 0:  # Each period is `t_mult` times as long as the last.
        growth = 1 + periods * (t_mult - 1)
        # The margin keeps a restart on its iteration, however a device rounds the logarithm.
        cycle = p.floor(p.log(growth) / math.log(t_mult) + 1e-12)
        phase = (growth / t_mult**cycle - 1) / (t_mult - 1)
    else:
        raise InvalidArgumentError(f"this policy needs t_mult above 0, and got {t_mult}")
    return lr_shrink**cycle * (min_lr + (max_lr - min_lr) * (1 + p.cos(math.pi * phase)) / 2)


def _constant_then_linear_warmup(
    i: Value,
    *,
    start_warmup_multiplier: float = 0.1,
    constant_warmup_num_iter: int = 10_000_000,
    linear_warmup_num_iter: int = 10_000_000,
) -> Value:
    return _warmup(i, start_warmup_multiplier, constant_warmup_num_iter, linear_warmup_num_iter)


def _warmup(i: Value, level: float, constant: int, linear: int) -> Value:
    ramp = _linear_warmup(i - constant, num_iter=linear, start_multiplier=level)
    return _switch(i, constant, level, ramp)


def _after_warmup(i: Value, level: float, constant: int, linear: int, later: Value) -> Value:
    return _switch(i - constant - linear, 0, _warmup(i, level, constant, linear), later)


def _composite_cyclical(
    i: Value,
    *,
    base_lr: float,
    start_warmup_multiplier: float = 0.1,
    constant_warmup_num_iter: int = 10_000_000,
    linear_warmup_num_iter: int = 10_000_000,
    cyclical_max_lr: float = 0.05,
    cyclical_step_size: int = 1_000_000,
    cyclical_decay: float = 1.0,
) -> Value:
    constant, linear = constant_warmup_num_iter, linear_warmup_num_iter
    later = _cyclical(
        i - constant - linear,
        base_lr=base_lr,
        max_lr=cyclical_max_lr,
        stepsize=cyclical_step_size,
        decay=cyclical_decay,
    )
    return _after_warmup(i, start_warmup_multiplier, constant, linear, later)


def _composite_cosine(
    i: Value,
    *,
    start_warmup_multiplier: float = 0.1,
    constant_warmup_num_iter: int = 10_000_000,
    linear_warmup_num_iter: int = 10_000_000,
    cosine_min_lr: float = 0.1,
    cosine_max_lr: float = 0.5,
    cosine_period: int = 50,
    cosine_t_mult: float = 1.0,
    cosine_lr_shrink: float = 0.99,
) -> Value:
    constant, linear = constant_warmup_num_iter, linear_warmup_num_iter
    later = _cosine(
        i - constant - linear,
        min_lr=cosine_min_lr,
        max_lr=cosine_max_lr,
        period=cosine_period,
        t_mult=cosine_t_mult,
        lr_shrink=cosine_lr_shrink,
    )
    return _after_warmup(i, start_warmup_multiplier, constant, linear, later)


_POLICIES: dict[str, Callable[..., Value]] = {
    "fixed": _fixed,
    "alter": _alter,
    "step": _step,
    "exp": _exp,
    "inv": _inv,
    "poly": _poly,
    "gate": _gate,
    "slope": _slope,
    "hill": _hill,
    "cyclical": _cyclical,
    "cosine": _cosine,
    "linearWarmup": _linear_warmup,
    "constantWarmup": _constant_warmup,
    "pieceWarmup": _piece_warmup,
    "constantThenLinearWarmup": _constant_then_linear_warmup,
    "compositeCyclical": _composite_cyclical,
    "compositeCosine": _composite_cosine,
}


def _settings_of(policy: Callable[..., Value]) -> dict[str, Any]:
    return {n: kind for n, kind in policy.__annotations__.items() if n not in ("i", "return")}


_KINDS = {"policy": str, "lr_scale": float} | {
    name: kind for policy in _POLICIES.values() for name, kind in _settings_of(policy).items()
}


def _by_stage(settings: Mapping[str, Any]) -> defaultdict[int | None, dict[str, Any]]:
    """Check the settings, and group them by sub-policy number, with the others under None."""
    stages: defaultdict[int | None, dict[str, Any]] = defaultdict(dict)
    for key, value in settings.items():
        match = _OF_SUB_POLICY.fullmatch(key)
        stage, name = (int(match[1]), match[2]) if match else (None, key)
        if name not in _KINDS or key == "lr_scale":  # Only a sub-policy has an `lr_scale`.
            raise unknown_attribute(key, _KINDS.keys() - {key})
        stages[stage][name] = checked_attribute(key, value, _KINDS[name])
    return stages


def _multiplier(i: Value, name: str, base_lr: float, settings: Mapping[str, Any]) -> Value:
    if name not in _POLICIES:
        raise InvalidArgumentError(
            f"there is no policy {quoted(name)}{suggestion(name, _POLICIES)}"
        )
    policy, settings = _POLICIES[name], {**settings, "base_lr": base_lr}
    return policy(i, **{key: settings[key] for key in _settings_of(policy) if key in settings})


def _composite(
    i: Value, lengths: Ints, base_lr: float, stages: Mapping[int | None, Mapping[str, Any]]
) -> Value:
    """Apply each sub-policy in order, counting from iteration 1. The last goes on for ever."""
    if not lengths or min(lengths) <= 0:
        raise GraphError("sub_policy_num_iters must be counts above 0")
    result = _fixed(i)
    for number, start in enumerate(itertools.accumulate(lengths[:-1], initial=0)):
        own = stages.get(number, {})
        if "policy" not in own:
            raise GraphError(f"the attribute 'sub_policy_{number}_policy' is missing")
        stage = own.get("lr_scale", 1.0) * _multiplier(i, own["policy"], base_lr, own)
        result = p.where(i > float(start), stage, result) if number else stage
    return result


@operator(
    "caffe2",
    "LearningRate",
    doc="`base_lr` times what the policy gives for this iteration, as a float32 scalar. The "
    f"policies, with Caffe2's settings, are {', '.join(_POLICIES)} and composite.",
)
def learning_rate(
    iteration: Value,
    *,
    base_lr: float,
    policy: str,
    sub_policy_num_iters: Ints = (),
    **settings: int | float | str,
) -> Value:
    i, stages = iteration_of(iteration).astype(FLOAT64), _by_stage(settings)
    if policy == "composite":
        return (base_lr * _composite(i, sub_policy_num_iters, base_lr, stages)).astype(FLOAT32)
    return (base_lr * _multiplier(i, policy, base_lr, stages[None])).astype(FLOAT32)
