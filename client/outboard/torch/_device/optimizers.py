"""Puts `stepping.as_whole` around the step of every optimizer, where PyTorch puts its hooks."""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from outboard.torch._tensors import stepping


def install() -> None:
    add_hooks = Optimizer.profile_hook_step
    Optimizer.profile_hook_step = staticmethod(lambda step: _as_whole(add_hooks(step)))
    kinds = [Optimizer]
    for kind in kinds:  # A class that has had an instance has its hooks already.
        kinds += kind.__subclasses__()
        if getattr(vars(kind).get("step"), "hooked", False):
            kind.step = _as_whole(kind.step)


def _as_whole(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        return stepping.as_whole(optimizer, method, optimizer, *args, **kwargs)

    return step
