"""Optimizers' counters, which recorded steps need on the device and direct steps on the CPU."""

import weakref
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_pre_hook,
)

from outboard.torch._function import capture as captures
from outboard.torch._lazy import dtypes, record, sending
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import RemoteTensor

_COUNTERS = ("step", "mu_product")  # PyTorch keeps these on the CPU, and reads them at each step.

# While an optimizer steps directly, this has the device's counters: each with its dict and its key.
_set_aside: weakref.WeakKeyDictionary[Optimizer, list[tuple[dict[str, Any], str, RemoteTensor]]]
_set_aside = weakref.WeakKeyDictionary()
# A recording has moved scalars of these optimizers' state to the device.
with_moved_state: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def install() -> None:
    register_optimizer_step_pre_hook(_to_cpu)


def _to_cpu(optimizer: Optimizer, *_: object) -> None:
    """Spare a direct step a round trip for each counter that a recorded step has moved."""
    if captures.current():
        return
    is_capturable = any(x.get("capturable") or x.get("fused") for x in optimizer.param_groups)
    is_known = hasattr(optimizer, "_init_group") or optimizer in with_moved_state
    if is_capturable or not is_known:
        return
    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    entries = [(state, key, state.get(key)) for state in states for key in _COUNTERS]
    found = [(s, key, x) for s, key, x in entries if isinstance(x, RemoteTensor) and not x.ndim]
    if found:
        with record.lock:
            arrays = sending.fetch_all([access.read(counter) for _, _, counter in found])
        for (state, key, _), array in zip(found, arrays, strict=True):
            state[key] = dtypes.as_cpu_tensor(array.copy())
        _set_aside[optimizer] = found


def to_device(optimizer: Optimizer) -> None:
    """Bring back the counters that a direct step has taken."""
    for state, key, counter in _set_aside.pop(optimizer, ()):
        if key in state:
            state[key] = counter.copy_(state[key])
