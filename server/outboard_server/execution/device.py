"""A device: a back end with its memory, its scheduler and the plans that were made for it."""

from collections.abc import Sequence

from outboard_kernels.backend import (
    Backend,
)
from outboard_kernels.cpu.backend import CpuBackend
from outboard_protocol.errors import DeviceError, quoted
from outboard_server.compiler.segments import Segment
from outboard_server.execution.conversions.copies import Copies
from outboard_server.execution.plan_cache import PlanCache
from outboard_server.execution.quotas.budget import Budget, Kind
from outboard_server.execution.residency import DeviceMemory
from outboard_server.execution.scheduling.time_slices import Scheduler


class Device:
    def __init__(self, backend: Backend, memory: int | None = None) -> None:
        """`memory` caps the bytes that the server takes there."""
        self.backend = backend
        self.name = backend.name
        self.memory = DeviceMemory(backend, backend.limit_memory(memory))
        self.copies = Copies(self.memory)
        self.scheduler = Scheduler()
        self.plans = PlanCache(self.memory, self.free_all)
        self.host = self  # `Devices` puts its CPU here, which gathers rows for a GPU.

    def running(self, segment: Segment) -> "Device":
        """Return the device for one segment of a run on this one."""
        return self.host if segment.is_host_gather else self

    def forget_plans(self, budget: Budget | None = None) -> None:
        """Drop the plans and the copies of converted weights that count in a budget, or all."""
        self.plans.forget(budget)
        self.copies.forget(budget)

    def free_all(self) -> None:
        """Free all that can be freed, for when another program has taken memory of our budget."""
        self.forget_plans()
        self.memory.evict_idle()
        self.backend.trim()


class Devices:
    """A server's GPUs and its CPU. Workspaces live on the GPUs, if there are any."""

    def __init__(self, homes: Sequence[Device]) -> None:
        self.homes = list(homes)  # those on which workspaces live
        self.default = homes[0]
        self._by_name = {"cpu": Device(CpuBackend())} | {device.name: device for device in homes}
        for device in homes:
            device.host = self._by_name["cpu"]

    def all(self) -> list[Device]:
        return list(self._by_name.values())

    def bytes_on_gpus(self) -> int:
        gpus = (device for device in self.homes if device.backend.has_own_memory)
        on_both = self.named("cpu").memory.budget.bytes_of(Kind.CACHED)  # the host's replicas
        return sum(device.memory.resident_bytes() for device in gpus) - on_both

    def named(self, name: str) -> Device:
        if name not in self._by_name:
            raise DeviceError(f"the server has no {quoted(name)}, only {', '.join(self._by_name)}")
        return self._by_name[name]
