"""The interface between the server and a device, which `cpu` and `cuda` each implement."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from outboard_kernels.program import Instruction, Program, Shape, Spec
from outboard_kernels.templates import Sizes, Template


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
    """The caller that waits for a compilation. This default never yields and is never cancelled."""

    user = ""

    def yield_point(self) -> None:
        """Let other users have the device, or raise to cancel the work. It is called often."""

    def waiting(self) -> AbstractContextManager[object]:
        """Release the device for a block, within which any thread may call `yield_point`."""
        return nullcontext()

    def reserve(self, nbytes: int) -> AbstractContextManager[object]:
        """Keep this much of the device's memory free for the length of a block."""
        return nullcontext()


class Timing(NamedTuple):
    """The time and memory that one part of a run took, such as a kernel or a copy."""

    positions: tuple[int, ...]  # its instructions: several if fused, none for copies in and out
    kind: str  # a label for people: a primitive's name, "fused", "cuBLAS", "copy in"...
    seconds: float
    nbytes: int  # of the results that it writes
    live_bytes: int  # of the temporaries that are alive while it runs
    # A loop's body has one timing for all trips, whose positions are those within that body.
    within: tuple[int, ...] = ()  # the positions of the loops around it, from the outermost inwards
    calls: int = 1


class Timings:
    """Appends to a list of timings, and adds up those of a loop's trips."""

    def __init__(self, timings: list[Timing]) -> None:
        self._timings = timings
        self._rows: dict[tuple[tuple[int, ...], int], int] = {}

    def add(self, timing: Timing, number: int) -> None:
        """`number` tells this kernel from the others of its body."""
        timings = self._timings
        row = self._rows.setdefault((timing.within, number), len(timings))
        if row == len(timings) or not timing.within:
            timings.append(timing)
            return
        sums = timings[row]
        timings[row] = sums._replace(
            seconds=sums.seconds + timing.seconds,
            nbytes=sums.nbytes + timing.nbytes,
            live_bytes=max(sums.live_bytes, timing.live_bytes),
            calls=sums.calls + 1,
        )


class Format(NamedTuple):
    """The way in which a kernel takes an operand without converting it first."""

    dtype: np.dtype
    order: Shape | None = None  # its axes in memory, from the outermost; None if any will do


class Executable(Protocol):
    """A program that has been compiled for one device."""

    peak_bytes: int  # of device memory that a run takes, beside its arguments and their copies
    pauses: bool  # If so, a run on a GPU has yield points, and therefore writes over no buffer.

    def take_constants(self) -> np.ndarray | None:
        """Hand over the program's constants as one array, if the device needs a copy of them.

        The caller keeps them like any tensor, and passes them to `run` as its last argument. They
        thus count in the device's budget, and can leave the device while the program is idle.
        The executables of one template all have the same constants.
        """

    def run(
        self,
        arguments: Sequence[Buffer | np.ndarray],
        replaced: Sequence[Buffer | None],
        yield_point: Callable[[], None],
        timings: list[Timing] | None = None,
    ) -> tuple[list[Buffer], list[np.ndarray]]:
        """Run the program, and return its stores and its fetches.

        `replaced` has, for each store, a buffer that nobody will read again, or None. The store may
        take over that memory, but only in a run that succeeds. A store that is updated in place is
        written early, and the writes are undone if the run fails: on a GPU by the run, and on the
        CPU by whoever has passed the `Draft`. With no buffer, it starts as a copy of its argument.

        `yield_point` is called wherever the run could stop, and raises to stop it. If `timings` is
        given, the run appends a `Timing` for each kernel and copy, in order. They leave out the
        time spent in `yield_point`.
        """


class TemplateCompiler(Protocol):
    """Compiles the programs that one template gives, and may reuse its work on earlier ones."""

    @property
    def nbytes(self) -> int:
        """The host memory that it has taken so far, beside what one executable takes."""

    def __call__(self, program: Program, sizes: Sizes, requester: Requester) -> Executable:
        """Compile `program`, which is the template filled with `sizes`."""


class Backend(Protocol):
    """A device. Its methods are thread-safe, and raise MemoryError for whatever does not fit."""

    name: str
    description: str
    # If true, tensors are copied in and out, and a run writes over the buffers that it replaces.
    has_own_memory: bool
    on_fatal_error: Callable[[Exception], None]  # called on a fault that needs a restart

    def empty_feed(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """Allocate host memory for a run's argument, of the kind that the device reads fastest."""

    def upload(self, array: np.ndarray, replaced: Buffer | None = None) -> Buffer:
        """Put `array` on the device. The caller must not change it afterwards."""

    def download(self, buffer: Buffer) -> np.ndarray:
        """Return the buffer's value, which later runs do not change. The caller must not either."""

    def compile(self, program: Program, requester: Requester) -> Executable: ...

    def compiler_for(self, template: Template) -> TemplateCompiler: ...

    def preferred_format(self, primitive: str, operand: Spec, tf32: bool) -> Format:
        """Say how to keep an operand for many runs. A program may pass it to `primitive` so."""

    def limit_memory(self, nbytes: int | None) -> int:
        """Cap the use of device memory, and return how many bytes that leaves for tensors."""

    def trim(self) -> None:
        """Return unused memory to the system, and check that the device still responds."""
