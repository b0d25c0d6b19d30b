"""The interface to a GPU, which `cupy_driver` implements and the tests emulate on the host."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from outboard_kernels.cuda.compiling.compiler import Compiler
from outboard_kernels.cuda.plan import Problem

Kernel = Callable[[int, Sequence[int]], None]  # launches this many blocks, with these arguments


class Memory(Protocol):
    """An allocation, which lasts as long as this object."""

    @property
    def ptr(self) -> int: ...


class Engine(NamedTuple):
    """A library's way of solving one problem."""

    workspace_bytes: int
    # takes the tensors' addresses, and the workspace's
    launch: Callable[[Sequence[int], int], None]
    name: str = ""  # It is the same for other problems that the library solves in this way.


class Driver(Protocol):
    """One GPU and one CUDA stream, which orders all work. Call its methods within `current`."""

    name: str
    description: str
    compiler: Compiler  # of the binaries that `load` takes

    def current(self) -> AbstractContextManager[None]:
        """Make this the thread's device, and raise CUDA's errors as MemoryError or DeviceFailed."""

    def limit_memory(self, nbytes: int | None) -> int:
        """Cap this process's use of the GPU, and return the bytes that `allocate` may hand out."""

    def trim(self) -> None:
        """Return freed allocations to CUDA."""

    def allocate(self, nbytes: int) -> Memory: ...

    def pinned(self, nbytes: int) -> np.ndarray:
        """Allocate bytes of pinned host memory, which the GPU can reach by itself."""

    def write(self, address: int, array: np.ndarray) -> None:
        """Copy a dense array to the device. A pinned one must not change until `synchronize`."""

    def read(self, address: int, array: np.ndarray) -> None:
        """Copy from the device into a dense array, which is ready after `synchronize`."""

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Copy from one address on the device to another."""

    def synchronize(self) -> None: ...

    def load(self, binary: bytes) -> Kernel:
        """Load a kernel until the result is dropped, which must not happen during a capture."""

    def engines(self, problem: Problem) -> Iterator[Engine]:
        """Yield a library's engines, its best guess first, or raise DeviceFailed if it has none."""

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` launches as a CUDA graph, and return a function that runs it."""
