"""Times a profiled run's kernels, and tracks the memory that their results really take."""

import time
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from outboard_kernels.backend import Timing, Timings
from outboard_kernels.cpu.calls import Call
from outboard_kernels.cpu.kernels import Kernel, takes_out
from outboard_kernels.cpu.loops import Loop
from outboard_kernels.program import Instruction, Program


class Stopwatch:
    def __init__(self, timings: list[Timing]) -> None:
        self._timings = Timings(timings)
        self._live_bytes = 0
        self._paused_seconds = 0.0

    def pausing(self, yield_point: Callable[[], None]) -> Callable[[], None]:
        """Wrap a yield point so that its time does not count for the kernel that calls it."""

        def paused() -> None:
            start = time.perf_counter()
            yield_point()
            self._paused_seconds += time.perf_counter() - start

        return paused

    def calls(
        self, program: Program, calls: Sequence[Call], within: tuple[int, ...] = ()
    ) -> list[Call]:
        """Return calls that are recorded. `within` has the positions of the loops around them."""
        instructions = program.instructions
        return [c._replace(kernel=self._timed(instructions[c.result], c, within)) for c in calls]

    def _timed(self, instruction: Instruction, call: Call, within: tuple[int, ...]) -> Kernel:
        position, kernel = call.result, call.kernel
        if instruction.primitive in ("constant", "result"):
            return kernel
        if isinstance(kernel, Loop):
            body = self.calls(instruction.param("body"), kernel.calls, (*within, position))
            kernel = Loop(instruction, body).call_by_call

        def timed(*operands: np.ndarray) -> np.ndarray:
            start = self._now()
            result = kernel(*operands)
            seconds = self._now() - start
            nbytes = 0
            for array in result if instruction.results else [result]:
                is_new = not any(np.may_share_memory(array, operand) for operand in operands)
                if is_new:
                    self._track(array)
                if is_new or takes_out(instruction):  # A view writes nothing.
                    nbytes += array.nbytes
            kind, live = instruction.primitive, self._live_bytes
            self._timings.add(Timing((position,), kind, seconds, nbytes, live, within), position)
            if within:  # The loop's own time leaves out that of its body.
                self._paused_seconds += self._now() - start
            return result

        return timed

    def copy_out(self, compact: Kernel) -> Kernel:
        """Wrap the function that compacts a result, so that each copy it makes is recorded."""

        def timed(value: np.ndarray) -> np.ndarray:
            start = self._now()
            result = compact(value)
            seconds = self._now() - start
            if isinstance(value, np.ndarray) and result is not value:
                self._track(result)
                timing = Timing((), "copy out", seconds, result.nbytes, self._live_bytes)
                self._timings.add(timing, 0)
            return result

        return timed

    def _now(self) -> float:
        return time.perf_counter() - self._paused_seconds

    def _track(self, array: np.ndarray) -> None:
        while isinstance(array.base, np.ndarray):
            array = array.base
        if isinstance(array, np.ndarray):  # A NumPy scalar cannot be tracked.
            self._live_bytes += array.nbytes
            weakref.finalize(array, self._release, array.nbytes)

    def _release(self, nbytes: int) -> None:
        self._live_bytes -= nbytes
