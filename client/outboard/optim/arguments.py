"""Reads an optimizer's arguments: its numbers, and its parameters with their groups."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from outboard_protocol.errors import InvalidArgumentError, quoted, suggestion

# Parameters are names of blobs, or groups such as {"params": names, "lr": 0.1}.
Parameters: TypeAlias = Iterable[str | Mapping[str, Any]]
# Settings are "lr", "weight_decay" and so on, as they hold for one parameter.
Settings: TypeAlias = Mapping[str, Any]


def require_range(what: str, value: float, least: float = 0, below: float = math.inf) -> float:
    if not isinstance(value, int | float | np.number) or not least <= value < below:
        raise InvalidArgumentError(f"{what} must be a number in [{least}, {below}), not {value!r}")
    return float(value)


def settings_by_parameter(parameters: Parameters, defaults: Settings) -> dict[str, Settings]:
    """Return each parameter's settings: its group's, with the defaults for what that leaves out."""
    defaults = _checked(defaults)
    found: dict[str, Settings] = {}
    for item in _several(parameters):
        group = dict(item) if isinstance(item, Mapping) else {"params": [item]}
        if "params" not in group:
            raise InvalidArgumentError("a parameter group needs the names of its blobs in 'params'")
        names = _several(group.pop("params"))
        for key in group.keys() - defaults.keys():
            raise InvalidArgumentError(
                f"a parameter group can set {', '.join(defaults)}, and not {quoted(str(key))}"
                f"{suggestion(str(key), defaults)}"
            )
        settings = {**defaults, **_checked(group)}
        if settings["lr"] and not defaults["lr"]:
            raise InvalidArgumentError(
                "a group's lr keeps its proportion to the optimizer's, so that one cannot be 0"
            )
        for name in names:
            if not isinstance(name, str):
                raise _no_names()
            if found.setdefault(name, settings) != settings:
                raise InvalidArgumentError(f"{quoted(name)} is in two parameter groups that differ")
    if not found:
        raise _no_names()
    return found


def base_rate(settings: Mapping[str, Settings], defaults: Settings) -> float:
    """Return what `optimizer.lr` stands for: `lr=` or, if no parameter has that, a group's rate."""
    rates = [each["lr"] for each in settings.values()]
    return float(defaults["lr"] if defaults["lr"] in rates else next(filter(None, rates), 0))


def _several(value: Any) -> list[Any]:
    is_several = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    return list(value) if is_several else [value]


def _checked(settings: Settings) -> Settings:
    return {name: _checked_setting(name, value) for name, value in settings.items()}


def _checked_setting(name: str, value: Any) -> Any:
    if name == "nesterov":
        return bool(value)
    if name != "betas":
        return require_range(name, value)
    if len(betas := _several(value)) != 2:
        raise InvalidArgumentError(f"betas must be two numbers, not {value!r}")
    return tuple(require_range("a beta", beta, below=1) for beta in betas)


def _no_names() -> InvalidArgumentError:
    return InvalidArgumentError(
        "an optimizer needs the names of blobs to train, such as a module's `parameters`"
    )
