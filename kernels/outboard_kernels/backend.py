"""What the server asks of a device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from outboard_kernels.program import Instruction, Program, Shape, Spec


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """A tensor on a device. Only the back end that made it looks at `memory`."""

    spec: Spec
    memory: Any


class GuardFailed(Exception):
    """A "guard" instruction found an element that breaks its condition."""

    def __init__(self, instruction: Instruction, element: float) -> None:
        self.instruction = instruction
        self.element = element


class DeviceFailed(Exception):
    """The device or one of its libraries is missing, or reported a fault."""


class CompileLimitExceeded(Exception):
    """Planning a program, or compiling one of its kernels, took too much time or memory."""


class Requester:
    """Whoever waits for a compilation. This one shares the device with nobody, and never stops."""

    user = ""

    def yield_point(self) -> None:
        """Called often. It may let others use the device first, or raise to stop the work."""

    def waiting(self) -> AbstractContextManager[object]:
        """Surrounds work that does not need the device. Any thread may then call `yield_point`."""
        return nullcontext()

    def reserve(self, nbytes: int) -> AbstractContextManager[object]:
        """Keep this much of the device's memory free, for the length of a block."""
        return nullcontext()


class Timing(NamedTuple):
    """One piece of a run's work, such as a kernel or a copy."""

    positions: tuple[int, ...]  # its instructions: several if fused, none for copies in and out
    kind: str  # for people: a primitive's name, "fused", "cuBLAS", "copy in"...
    seconds: float
    nbytes: int  # of the results that it writes
    live_bytes: int  # of the temporaries that are alive while it runs


class Executable(Protocol):
    """A program, made ready for one device."""

    peak_bytes: int  # of device memory that a run takes, beside its arguments

    def take_constants(self) -> np.ndarray | None:
        """The program's constants, if the device needs a copy of them.

        The caller keeps them like any tensor, and passes them to `run` as its last argument. They
        thus count in the device's budget, and can leave the device while the program is idle.
        """

    def run(
        self,
        arguments: Sequence[Buffer | np.ndarray],
        replaced: Sequence[Buffer | None],
        yield_point: Callable[[], None],
        timings: list[Timing] | None = None,
    ) -> tuple[list[Buffer], list[np.ndarray]]:
        """Return the program's stores and fetches.

        `replaced` has, for each store, a buffer that nobody will read again, or None. The store
        may take over its memory, but only in a run that succeeds. `yield_point` is called wherever
        the run could stop, and raises to stop it. If `timings` is given, the run appends one for
        each piece of its work, in order. Time spent in `yield_point` is in none of them.
        """


class Backend(Protocol):
    """A device. It raises MemoryError for whatever does not fit, and is safe between threads."""

    name: str
    description: str
    # Such a device copies tensors in and out, and a run there writes over the buffers it replaces.
    has_own_memory: bool
    on_fatal_error: Callable[[Exception], None]  # hears of a fault that only a restart can clear

    def empty_feed(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """Host memory to receive a run's argument in, of the kind that the device reads fastest."""

    def upload(self, array: np.ndarray, replaced: Buffer | None = None) -> Buffer:
        """Put `array`, which the caller gives up, on the device."""

    def download(self, buffer: Buffer) -> np.ndarray:
        """The buffer's present value, which later runs do not change. Not to be written."""

    def compile(self, program: Program, requester: Requester) -> Executable: ...

    def limit_memory(self, nbytes: int | None) -> int:
        """Take no more than this, or than the device has; give what that leaves for tensors."""

    def trim(self) -> None:
        """Give unused memory back to the system, and see that the device still answers."""
