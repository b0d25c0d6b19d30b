"""Decides which of a run's tensors stay off its GPU, as far as the run needs only parts of them."""

import time
from collections.abc import Iterable

from outboard_server.compiler.host_gathers import HostTensors
from outboard_server.compiler.primitives import Key
from outboard_server.execution.residency import DeviceMemory, ManagedTensor

_LARGE = 1 / 16  # of the GPU's memory
_SECONDS_AFTER_EVICTION = 60.0


def left_on_host(
    memory: DeviceMemory, tensors: Iterable[tuple[Key, object]], is_forced: bool
) -> HostTensors:
    """Choose the large tensors that would push others out, or that others have just pushed out.

    A run that has found no room on the GPU `is_forced` to leave all its large tensors.
    """
    absent = {
        key: tensor
        for key, tensor in tensors
        if isinstance(tensor, ManagedTensor) and (is_forced or not memory.holds(tensor))
    }
    budget, lately = memory.budget, time.monotonic() - _SECONDS_AFTER_EVICTION
    is_tight = is_forced or sum(tensor.nbytes for tensor in absent.values()) > budget.free
    left = {
        key: tensor.nbytes
        for key, tensor in absent.items()
        if tensor.nbytes >= _LARGE * budget.limit
        and (is_tight or memory.evicted_at(tensor) > lately)
    }
    is_firm = is_forced or any(2 * nbytes > budget.limit for nbytes in left.values())
    return HostTensors(frozenset(left), is_firm)
