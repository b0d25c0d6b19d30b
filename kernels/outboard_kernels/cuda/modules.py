"""The kernels that are loaded on a GPU."""

from collections.abc import Collection

from outboard_kernels.cuda.driver import Driver, Kernel

# The driver sets this much aside for them in the memory of a GPU. It holds some thousands.
MODULE_BYTES = 128 << 20


class Modules:
    """The only owner of loaded kernels. Its methods need the device's lock.

    A kernel is unloaded on whichever thread drops it, and that would break another thread's
    capture. So plans keep only their binaries, and look each kernel up here when they launch it.
    """

    def __init__(self, driver: Driver, capacity: int = MODULE_BYTES) -> None:
        # It grows when kernels are unloaded, after which no earlier CUDA graph may be launched.
        self.generation = 0
        self._driver = driver
        self._capacity = capacity
        self._nbytes = 0
        self._kernels: dict[bytes, Kernel] = {}

    def __getitem__(self, binary: bytes) -> Kernel:
        return self._kernels[binary]

    def load(self, binaries: Collection[bytes]) -> None:
        """Have all of these loaded. If they do not fit beside the others, the others go."""
        needed = sum(len(binary) for binary in binaries if binary not in self._kernels)
        if needed and self._nbytes + needed > self._capacity:
            self._unload_all()
        for binary in binaries:
            if binary not in self._kernels:
                self._kernels[binary] = self._driver.load(binary)
                self._nbytes += len(binary)

    def _unload_all(self) -> None:
        self._driver.synchronize()
        self.generation += 1
        self._kernels.clear()
        self._nbytes = 0
