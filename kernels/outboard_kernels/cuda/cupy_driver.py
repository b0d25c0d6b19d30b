"""The driver for a real GPU: memory, kernels and graphs through CuPy."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cupy
import numpy as np
from cupy.cuda import runtime

from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda.driver import Kernel, Memory
from outboard_kernels.cuda.libraries import Cublas, Cudnn
from outboard_kernels.cuda.nvrtc import KernelCache
from outboard_kernels.cuda.plan import THREADS

# An allowance for the CUDA context, the libraries and loaded kernels, which the pool cannot see.
_OUTSIDE_POOL_BYTES = 1 << 30
_OUT_OF_MEMORY = 2  # as both the runtime and the driver number it
_COMPILERS = min(8, os.cpu_count() or 1)


class CupyDriver:
    def __init__(self, index: int, kernel_cache: Path) -> None:
        self.name = f"cuda:{index}"
        self.description = runtime.getDeviceProperties(index)["name"].decode()
        self._index = index
        self._pool = cupy.cuda.MemoryPool()
        self._cubins = KernelCache(kernel_cache, f"sm_{cupy.cuda.Device(index).compute_capability}")
        self._capturing = threading.Lock()  # loading a kernel may wait for all streams
        self._kernel = functools.lru_cache(maxsize=4096)(self._compile)
        with cupy.cuda.Device(index):
            self._stream = cupy.cuda.Stream(non_blocking=True)  # as capture requires
        with self.current():
            self.gemm = Cublas(self._stream.ptr, self.allocate).gemm
            self.engines = Cudnn(self._stream.ptr).engines

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        try:
            with cupy.cuda.Device(self._index), self._stream:
                yield
        except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
            kind = MemoryError if error.status == _OUT_OF_MEMORY else DeviceFailed
            raise kind(str(error)) from error

    def limit_memory(self, nbytes: int | None) -> int:
        total = runtime.memGetInfo()[1]
        usable = max(min(nbytes or total, total) - _OUTSIDE_POOL_BYTES, 64 << 20)
        self._pool.set_limit(size=usable)
        return usable - self._pool.used_bytes()

    def trim(self) -> None:
        self._pool.free_all_blocks()

    def allocate(self, nbytes: int) -> Memory:
        return self._pool.malloc(nbytes)  # CuPy's OutOfMemoryError is a MemoryError

    def pinned(self, nbytes: int) -> np.ndarray:
        memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(nbytes), 0)
        return np.frombuffer(memory, np.uint8, nbytes)

    def write(self, address: int, array: np.ndarray) -> None:
        self._copy(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice)

    def read(self, address: int, array: np.ndarray) -> None:
        self._copy(array.ctypes.data, address, array.nbytes, runtime.memcpyDeviceToHost)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def compile(self, sources: Sequence[str]) -> list[Kernel]:
        # Threads of this plan's own, so that it never queues behind someone else's large one.
        with ThreadPoolExecutor(_COMPILERS, "outboard-nvrtc") as compilers:
            return list(compilers.map(self._kernel, sources))

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        with self._capturing:
            self._stream.begin_capture()
            try:
                enqueue()
            finally:
                graph = self._stream.end_capture()
        return functools.partial(graph.launch, self._stream)

    def _copy(self, target: int, source: int, nbytes: int, direction: int) -> None:
        if nbytes:
            runtime.memcpyAsync(target, source, nbytes, direction, self._stream.ptr)

    def _compile(self, source: str) -> Kernel:
        cubin, module = self._cubins.cubin(source), cupy.cuda.Module()
        with self._capturing, self.current():
            module.load(cubin)
            kernel = module.get_function("kernel")
        return lambda blocks, arguments: kernel(
            (blocks,), (THREADS,), tuple(map(np.int64, arguments))
        )
