"""Gives back, now and then, what an idle server no longer needs, and watches the host's memory."""

import asyncio
import gc
import logging

from outboard_kernels.backend import DeviceFailed
from outboard_server.execution.quotas.host import HostMemory
from outboard_server.state.runtime import Runtime

logger = logging.getLogger("outboard")

_SECONDS = 5
_MEASURING_SECONDS = 0.5


async def keep_up(runtime: Runtime) -> None:
    busy_seconds = dict.fromkeys(runtime.devices.all(), 0.0)
    while True:
        await asyncio.sleep(_SECONDS)
        gc.collect(0)  # gRPC leaves a small cycle behind for each call.
        for workspace in runtime.workspaces.all():
            workspace.receipts.expire()
        for device, before in busy_seconds.items():
            busy_seconds[device] = sum(device.scheduler.seconds.copy().values())
            if busy_seconds[device] == before:  # Others' programs may want an idle device's memory.
                try:
                    await runtime.workers.run(device.backend.trim)
                except (
                    DeviceFailed,
                    MemoryError,
                ) as error:  # A lasting failure stops the server too.
                    logger.error("%s failed while it was idle: %s", device.name, error)


async def watch_memory(runtime: Runtime) -> None:
    while isinstance(runtime.host, HostMemory):
        await asyncio.sleep(_MEASURING_SECONDS)
        try:
            await asyncio.to_thread(runtime.host.measure)
        except OSError as error:  # It may pass, as when too many files are open.
            logger.error("cannot measure the host's memory: %s", error)
        await runtime.memory.unload_excess()
