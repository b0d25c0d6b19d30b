"""The few things that the CUDA back end needs a GPU for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from outboard_kernels.cuda.compiling.compiler import Compiler
from outboard_kernels.cuda.plan import ConvolutionProblem, Gemm

Kernel = Callable[[int, Sequence[int]], None]  # launches this many blocks, with these arguments


class Memory(Protocol):
    """An allocation, which lasts as long as this object."""

    @property
    def ptr(self) -> int: ...


class Engine(NamedTuple):
    """A convolution that cuDNN has planned."""

    workspace_bytes: int
    launch: Callable[[Sequence[int], int], None]  # the step's addresses, and the workspace's


class Driver(Protocol):
    """One GPU and one stream, on which all work is ordered. Every method needs `current`."""

    name: str
    description: str
    compiler: Compiler  # of the binaries that `load` takes

    def current(self) -> AbstractContextManager[None]:
        """Make this the thread's device. Its errors become MemoryError or DeviceFailed."""

    def limit_memory(self, nbytes: int | None) -> int:
        """Cap this process's use of the GPU, and give the bytes that `allocate` may hand out."""

    def trim(self) -> None:
        """Give freed allocations back to the driver."""

    def allocate(self, nbytes: int) -> Memory: ...

    def pinned(self, nbytes: int) -> np.ndarray:
        """Bytes of host memory that the GPU can reach by itself."""

    def write(self, address: int, array: np.ndarray) -> None:
        """Copy a dense array to the device. A pinned one must not change until `synchronize`."""

    def read(self, address: int, array: np.ndarray) -> None:
        """Fill a dense array from the device, after all earlier work and by `synchronize`."""

    def synchronize(self) -> None: ...

    def load(self, binary: bytes) -> Kernel:
        """The kernel stays on the device until it is dropped, which a capture must not see."""

    def gemm(self, gemm: Gemm, addresses: Sequence[int]) -> None: ...

    def engines(self, problem: ConvolutionProblem) -> Iterator[Engine]:
        """cuDNN's engines, its best guess first. With none, DeviceFailed gives its reason."""

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` launches, without running it, as a graph to launch later."""
