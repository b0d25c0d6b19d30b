"""Gives back a device's memory, after a workspace has moved to another or been deleted."""

import contextlib
import time

from outboard_protocol.errors import OutOfMemoryError
from outboard_server.execution.device import Device
from outboard_server.execution.residency import ManagedTensor
from outboard_server.state.workspace import Workspace

_SECONDS_FOR_READERS = 2.0  # A reader's run that began before the move is waited for this long.
_POLL_SECONDS = 0.005


def vacate(device: Device, tensors: set[ManagedTensor], workspaces: list[Workspace]) -> None:
    """Take tensors off the device, unless one of the workspaces that live there has them.

    This blocks, and cannot fail. A tensor that must stay, for a reader's run or for want of host
    memory, leaves when it is next used or when the device needs room.
    """
    for other in workspaces:
        if other.is_loaded and other.home is device:
            tensors = tensors - other.tensors()
    device.copies.drop_those_of(tensors)
    give_up_at = time.monotonic() + _SECONDS_FOR_READERS
    with contextlib.suppress(OutOfMemoryError, MemoryError):
        while (tensors := device.memory.evict(tensors)) and time.monotonic() < give_up_at:
            time.sleep(_POLL_SECONDS)
    device.backend.trim()
