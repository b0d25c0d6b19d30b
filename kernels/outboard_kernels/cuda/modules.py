"""The kernels that are loaded on a GPU."""

from collections.abc import Collection

from outboard_kernels.cuda.driver import Driver, Kernel

# The driver sets this much of a GPU's memory aside for kernels, which is enough for thousands.
MODULE_BYTES = 128 << 20


class Modules:
    """The only owner of loaded kernels. Its methods need the GPU's lock.

    A kernel is unloaded on whichever thread drops it, and that would break another thread's
    capture. So plans keep only their binaries, and look each kernel up here when they launch it.
    """

    def __init__(self, driver: Driver, capacity: int = MODULE_BYTES) -> None:
        # The generation grows when kernels are unloaded, which invalidates earlier CUDA graphs.
        self.generation = 0
        self._driver = driver
        self._capacity = capacity
        self._nbytes = 0
        self._kernels: dict[bytes, Kernel] = {}

    def __getitem__(self, binary: bytes) -> Kernel:
        return self._kernels[binary]

    def load(self, binaries: Collection[bytes]) -> None:
        """Load all of these kernels. If they do not fit beside the others, unload the others."""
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
