"""The `Driver` for a real GPU: memory, kernels and CUDA graphs through CuPy."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import cupy
import numpy as np
from cupy.cuda import runtime

from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda.allocator import Allocator
from outboard_kernels.cuda.cards import require_supported
from outboard_kernels.cuda.compiling.compiler import Compiler
from outboard_kernels.cuda.cublas import Cublas
from outboard_kernels.cuda.cudnn import Cudnn
from outboard_kernels.cuda.driver import Engine, Kernel, Memory
from outboard_kernels.cuda.modules import MODULE_BYTES
from outboard_kernels.cuda.plan import THREADS, Gemm, Problem

# The allocator does not see our kernels, the CUDA context or the libraries' kernels.
_UNSEEN_BYTES = MODULE_BYTES + (1 << 30)
_OUT_OF_MEMORY = 2  # the same status in CUDA's runtime and driver APIs

# GPUs of one architecture share their worker processes and their compiled kernels.
_compiler_for = functools.cache(Compiler.for_gpu)


class CupyDriver:
    def __init__(self, index: int, kernel_cache: Path) -> None:
        self.name = f"cuda:{index}"
        self._device = index
        self._allocator = Allocator(_translated_errors()(runtime.malloc), runtime.free)
        with _translated_errors():
            properties = runtime.getDeviceProperties(index)
        self.description = properties["name"].decode()
        capability = 10 * properties["major"] + properties["minor"]
        require_supported(self.description, capability)
        self.compiler = _compiler_for(f"sm_{capability}", kernel_cache)
        with _translated_errors():
            runtime.setDevice(index)
            self._stream = cupy.cuda.Stream(non_blocking=True)  # Capture requires non-blocking.
            self._cublas = Cublas(self._stream.ptr, self.allocate)
            self._cudnn = Cudnn.on_stream(self._stream.ptr, capability)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        # `with cupy.cuda.Device` would switch back to the first GPU afterwards, which starts a
        # context there, and fails if that GPU is one that has been left out.
        with _translated_errors():
            runtime.setDevice(self._device)
            with self._stream:
                yield

    def limit_memory(self, nbytes: int | None) -> int:
        total = runtime.memGetInfo()[1]
        self._allocator.limit = usable = max(min(nbytes or total, total) - _UNSEEN_BYTES, 64 << 20)
        self._allocator.trim()
        return usable - self._allocator.held_bytes

    def trim(self) -> None:
        self._allocator.trim()

    def allocate(self, nbytes: int) -> Memory:
        return self._allocator.allocate(nbytes)

    def pinned(self, nbytes: int) -> np.ndarray:
        memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(nbytes), 0)
        return np.frombuffer(memory, np.uint8, nbytes)

    def write(self, address: int, array: np.ndarray) -> None:
        self._copy(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice)

    def read(self, address: int, array: np.ndarray) -> None:
        self._copy(array.ctypes.data, address, array.nbytes, runtime.memcpyDeviceToHost)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._copy(target, source, nbytes, runtime.memcpyDeviceToDevice)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def load(self, binary: bytes) -> Kernel:
        module = cupy.cuda.Module()
        module.load(binary)
        kernel = module.get_function("kernel")  # The kernel keeps its module loaded.
        return lambda blocks, arguments: kernel(
            (blocks,), (THREADS,), tuple(map(np.int64, arguments))
        )

    def engines(self, problem: Problem) -> Iterator[Engine]:
        if isinstance(problem, Gemm):
            return self._cublas.engines(problem)
        return self._cudnn.engines(problem)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        self._stream.begin_capture()
        try:
            enqueue()
        except BaseException:
            # The CUDA stream must leave capture mode. That fails too, with a less useful error.
            with contextlib.suppress(runtime.CUDARuntimeError):
                self._stream.end_capture()
            raise
        return functools.partial(self._stream.end_capture().launch, self._stream)

    def _copy(self, target: int, source: int, nbytes: int, direction: int) -> None:
        if nbytes:
            runtime.memcpyAsync(target, source, nbytes, direction, self._stream.ptr)


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
        kind = MemoryError if error.status == _OUT_OF_MEMORY else DeviceFailed
        raise kind(str(error)) from error
