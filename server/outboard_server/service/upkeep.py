"""Gives back, now and then, what an idle server no longer needs."""

import asyncio
import logging

from outboard_kernels.backend import DeviceFailed
from outboard_server.box import Box

logger = logging.getLogger("outboard")

_SECONDS = 5


async def keep_up(box: Box) -> None:
    busy_seconds = dict.fromkeys(box.devices.all(), 0.0)
    while True:
        await asyncio.sleep(_SECONDS)
        for device, before in busy_seconds.items():
            busy_seconds[device] = sum(device.turns.seconds.copy().values())
            if busy_seconds[device] == before:  # teammates run other programs there
                try:
                    await box.workers.start(device.backend.trim)
                except (DeviceFailed, MemoryError) as error:  # a lasting one ends the server too
                    logger.error("%s failed while it was idle: %s", device.name, error)
        for workspace in box.workspaces.loaded():
            if box.workers.is_idle(workspace):
                workspace.receipts.drop_old_outputs()
