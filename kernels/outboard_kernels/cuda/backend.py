"""A GPU as the server sees it: its buffers, and the stream and memory that its plans share."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import numpy as np

from outboard_kernels.backend import Buffer, DeviceFailed
from outboard_kernels.cpu.memory import require_host_memory
from outboard_kernels.cuda import planner
from outboard_kernels.cuda.driver import Driver, Memory
from outboard_kernels.cuda.executable import MAILBOX_BYTES, CudaExecutable
from outboard_kernels.cuda.plan import ConvolutionProblem
from outboard_kernels.cuda.staging import Staging
from outboard_kernels.cuda.tuning import choose_engine
from outboard_kernels.program import Program, Shape, Spec

_STAGING_BYTES = 256 << 20


class CudaBackend:
    def __init__(self, driver: Driver, optimize: bool = True) -> None:
        self.driver = driver
        self.name = driver.name
        self.description = driver.description
        self._optimize = optimize
        self._lock = threading.Lock()
        self._arena: Memory | None = None
        self._arena_bytes = 0
        with self.exclusive():
            self.mailbox = driver.pinned(MAILBOX_BYTES)
            self._staging = Staging(driver.pinned(_STAGING_BYTES))
        choose = functools.partial(choose_engine, driver, self.exclusive)
        self.convolution = functools.lru_cache(maxsize=1024)(choose)

    def empty_feed(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return self._staging.empty(Spec(dtype, shape))

    def upload(self, array: np.ndarray, replaced: Buffer | None = None) -> Buffer:
        with self.exclusive():
            buffer = self.buffer(Spec(array.dtype, array.shape), replaced)
            self.driver.write(buffer.memory.ptr, array)
            self.driver.synchronize()
        return buffer

    def download(self, buffer: Buffer) -> np.ndarray:
        require_host_memory(buffer.spec.nbytes)
        array = np.empty(buffer.spec.shape, buffer.spec.dtype)
        with self.exclusive():
            self.driver.read(buffer.memory.ptr, array)
            self.driver.synchronize()
        return array

    def compile(self, program: Program) -> CudaExecutable:
        def has_engine(problem: ConvolutionProblem) -> bool:
            return self.convolution(problem) is not None

        return CudaExecutable(self, planner.plan(program, has_engine, self._optimize))

    def limit_memory(self, nbytes: int | None) -> int:
        with self.exclusive():
            return self.driver.limit_memory(nbytes)

    def trim(self) -> None:
        with self.exclusive():
            self._arena = None
            self.driver.trim()

    def is_usable(self) -> bool:
        try:
            with self.exclusive():
                self.driver.synchronize()
        except DeviceFailed:
            return False
        return True

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the stream, the mailbox and the arena. The methods below need it."""
        with self._lock, self.driver.current():
            yield

    def buffer(self, spec: Spec, replaced: Buffer | None) -> Buffer:
        """Memory for a new value. Keeping the old address keeps captured graphs valid."""
        if replaced is not None and replaced.spec == spec:
            return replaced
        try:
            return Buffer(spec, self.driver.allocate(spec.nbytes))
        except MemoryError:
            self._arena = None  # which an earlier plan may have grown beyond present needs
            return Buffer(spec, self.driver.allocate(spec.nbytes))

    def arena(self, nbytes: int) -> int:
        """The address of scratch memory that all plans share, grown to at least `nbytes`."""
        if self._arena is None or nbytes > self._arena_bytes:
            self._arena = None  # first, so that the old and the new need not both fit
            self.driver.trim()
            self._arena, self._arena_bytes = self.driver.allocate(nbytes), nbytes
        return self._arena.ptr
