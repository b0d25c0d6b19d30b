"""What all plans on one GPU share: its CUDA stream, scratch arena, kernels and lock."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from outboard_kernels.backend import Buffer, DeviceFailed
from outboard_kernels.cuda.driver import Driver, Memory
from outboard_kernels.cuda.modules import Modules
from outboard_kernels.program import Spec

# Small results come back through pinned memory, so that a run waits for the GPU only once.
READBACK_BYTES = 1 << 20


class Context:
    def __init__(self, driver: Driver, on_fatal_error: Callable[[Exception], None]) -> None:
        self.driver = driver
        self.modules = Modules(driver)
        self._on_fatal_error = on_fatal_error
        self._fatal_error: DeviceFailed | None = None
        self._lock = threading.Lock()
        self._arena: Memory | None = None
        self._arena_bytes = 0
        with self.exclusive():
            self.readback = driver.pinned(READBACK_BYTES)

    def require_usable(self) -> None:
        """Raise if the GPU has had a sticky error. Code that carries on after errors calls this."""
        if self._fatal_error:
            raise DeviceFailed(str(self._fatal_error))

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the GPU's lock, which every use of the driver and of the methods below needs.

        Some of CUDA's errors are sticky: every later call fails too, until the process ends. After
        any error, this therefore checks whether the GPU still responds.
        """
        with self._lock:
            self.require_usable()
            try:
                with self.driver.current():
                    yield
            except (DeviceFailed, MemoryError):
                self._notice_sticky_error()
                raise

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Let go of the lock for a block. Others may then use the arena, and unload kernels."""
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()
        self.require_usable()

    def buffer(self, spec: Spec, replaced: Buffer | None) -> Buffer:
        """Return memory for a value. Reusing `replaced` keeps captured CUDA graphs valid."""
        if replaced is not None and replaced.spec == spec:
            return replaced
        try:
            return Buffer(spec, self.driver.allocate(spec.nbytes))
        except MemoryError:
            self._arena = None  # An earlier plan may have grown it beyond present needs.
            return Buffer(spec, self.driver.allocate(spec.nbytes))

    def arena(self, nbytes: int) -> int:
        """Return the address of the scratch arena, after growing it to at least `nbytes`."""
        if self._arena is None or nbytes > self._arena_bytes:
            self.trim()  # The old arena is freed first, so that both need not fit at once.
            self._arena, self._arena_bytes = self.driver.allocate(nbytes), nbytes
        return self._arena.ptr

    def trim(self) -> None:
        self._arena = None
        self.driver.trim()

    def give_up(self, reason: str) -> DeviceFailed:
        """Refuse all further use of the GPU and tell the server. Return the error to raise."""
        if not self._fatal_error:
            self._fatal_error = DeviceFailed(reason)
            self._on_fatal_error(self._fatal_error)
        return DeviceFailed(reason)

    def _notice_sticky_error(self) -> None:
        try:
            with contextlib.suppress(MemoryError), self.driver.current():
                self.driver.synchronize()
        except DeviceFailed as error:
            self.give_up(str(error))
