"""The budget of the host's memory, in which all users' memory quotas lie."""

from collections.abc import Callable

from outboard_kernels.cpu import memory
from outboard_server.execution.quotas.budget import Budget

# Some memory has no charge: gRPC's buffers, threads' stacks, gaps in the heap and compilers.
# gRPC alone takes in tens of megabytes of each upload that is still waiting for room.
_BASE_RESERVE, _MAX_RESERVE, _SHARE_IN_RESERVE = 192 << 20, 4 << 30, 0.1
_MIN_LIMIT = 64 << 20  # However little is left, small calls should still be served.


class HostMemory(Budget):
    def __init__(self, on_gpus: Callable[[], int]) -> None:
        """`on_gpus` returns the bytes of charged tensors that take no host memory now."""
        self._on_gpus = on_gpus
        total = memory.total_bytes()
        self._reserve = int(min(_BASE_RESERVE + _SHARE_IN_RESERVE * total, _MAX_RESERVE))
        self._at_start = memory.resident_bytes()
        self.capacity = max(_MIN_LIMIT, total - self._at_start - self._reserve)
        super().__init__("the server's memory", self.capacity)

    @property
    def free(self) -> int:
        return self.limit - self.used + self._on_gpus()

    def measure(self) -> None:
        """Lower the limit while other programs, or uncharged memory, leave less. This blocks."""
        uncharged = memory.resident_bytes() - self._at_start - (self.limit - self.free)
        if uncharged > self._reserve // 2 and self._measured_limit() < self.capacity:
            memory.return_free_memory()
        self.limit = min(self.capacity, max(_MIN_LIMIT, self._measured_limit()))

    def _measured_limit(self) -> int:
        # Half of the reserve may be in use, for that is what it is there for.
        return self.used - self._on_gpus() + memory.available_bytes() - self._reserve // 2
