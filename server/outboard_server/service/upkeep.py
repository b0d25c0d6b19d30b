"""Gives back, now and then, what an idle server no longer needs, and watches the host's memory."""

import asyncio
import gc
import logging

from outboard_kernels.backend import DeviceFailed
from outboard_server.box import Box
from outboard_server.quotas.host import HostMemory

logger = logging.getLogger("outboard")

_SECONDS = 5
_MEASURING_SECONDS = 0.5


async def keep_up(box: Box) -> None:
    busy_seconds = dict.fromkeys(box.devices.all(), 0.0)
    while True:
        await asyncio.sleep(_SECONDS)
        gc.collect(0)  # gRPC leaves a small cycle behind for each call.
        for workspace in box.workspaces.all():
            workspace.receipts.expire()
        for device, before in busy_seconds.items():
            busy_seconds[device] = sum(device.turns.seconds.copy().values())
            if busy_seconds[device] == before:  # teammates run other programs there
                try:
                    await box.workers.run(device.backend.trim)
                except (DeviceFailed, MemoryError) as error:  # a lasting one ends the server too
                    logger.error("%s failed while it was idle: %s", device.name, error)


async def watch_memory(box: Box) -> None:
    while isinstance(box.host, HostMemory):
        await asyncio.sleep(_MEASURING_SECONDS)
        try:
            await asyncio.to_thread(box.host.measure)
        except OSError as error:  # such as too many open files, which may pass
            logger.error("cannot measure the host's memory: %s", error)
        await box.room.unload_excess()
