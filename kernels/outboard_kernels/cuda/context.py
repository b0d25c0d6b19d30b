"""What all plans on one GPU share: its stream, scratch arena and kernels, and the lock on them."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from outboard_kernels.backend import Buffer, DeviceFailed
from outboard_kernels.cuda.driver import Driver, Memory
from outboard_kernels.cuda.modules import Modules
from outboard_kernels.program import Spec

# Small results come back through pinned memory, so that a run waits for the GPU only once.
MAILBOX_BYTES = 1 << 20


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
            self.mailbox = driver.pinned(MAILBOX_BYTES)

    def require_usable(self) -> None:
        """For code that would go on after an error, which it must not after a sticky one."""
        if self._fatal_error:
            raise DeviceFailed(str(self._fatal_error))

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the GPU. Every use of the driver, and of the methods below, is within this.

        Some of CUDA's errors are sticky: every later call fails too, until the process ends. Any
        error is therefore followed by a look at whether the GPU still answers.
        """
        with self._lock:
            self.require_usable()
            try:
                with self.driver.current():
                    yield
            except (DeviceFailed, MemoryError):
                self._notice_sticky_error()
                raise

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
        """The address of the scratch memory, grown to at least `nbytes`."""
        if self._arena is None or nbytes > self._arena_bytes:
            self.trim()  # first, so that the old and the new need not both fit
            self._arena, self._arena_bytes = self.driver.allocate(nbytes), nbytes
        return self._arena.ptr

    def trim(self) -> None:
        self._arena = None
        self.driver.trim()

    def _notice_sticky_error(self) -> None:
        try:
            with contextlib.suppress(MemoryError), self.driver.current():
                self.driver.synchronize()
        except DeviceFailed as error:
            self._fatal_error = error
            self._on_fatal_error(error)
