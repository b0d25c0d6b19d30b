"""Makes an optimizer's step all or nothing, and a point at which the record is sent.

A step may turn out to have failed long after its Python has run, as with a bad label. None of its
operators then counts, not even a decay that needs no gradient, and the state is as it was before.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer, optimizer

from outboard.torch._lazy import pacing, record
from outboard.torch._tensors.tensor import RemoteTensor


class _Beginning(NamedTuple):
    position: tuple[int, int]
    restore: Callable[[], None]


_under_way: weakref.WeakKeyDictionary[Optimizer, _Beginning] = weakref.WeakKeyDictionary()


def install() -> None:
    optimizer.register_optimizer_step_pre_hook(_before_step)
    optimizer.register_optimizer_step_post_hook(_after_step)


def _before_step(stepping: Optimizer, *_: Any) -> None:
    groups = stepping.param_groups
    parameters = [p for group in groups for p in group["params"] if isinstance(p, RemoteTensor)]
    if parameters and not record.is_in_use():
        restore = _note(stepping.state, parameters)
        _under_way[stepping] = _Beginning(record.main.position, restore)


def _after_step(stepping: Optimizer, *_: Any) -> None:
    if not (began := _under_way.pop(stepping, None)):
        return
    with record.lock:
        record.main.join(began.position, began.restore)
    pacing.after_step()


def _note(state: dict[Any, Any], parameters: list[RemoteTensor]) -> Callable[[], None]:
    """Return a function that restores the part of an optimizer's state that is on this machine."""
    entries = [(parameter, dict(state.get(parameter, ()))) for parameter in parameters]
    values = (x for _, entry in entries for x in entry.values())
    counters = [(x, x.item()) for x in values if type(x) is torch.Tensor and not x.ndim]

    def restore() -> None:
        state.update(entries)
        for parameter, entry in entries:
            if not entry:
                del state[parameter]
        for counter, number in counters:
            counter.data.fill_(number)

    return restore
