"""Times a profiled run's kernels, and tracks the memory that their results really take."""

import time
import weakref
from collections.abc import Callable

import numpy as np

from outboard_kernels.backend import Timing
from outboard_kernels.cpu.kernels import Kernel, takes_out
from outboard_kernels.program import Program


class Stopwatch:
    def __init__(self, program: Program, timings: list[Timing]) -> None:
        self._instructions = program.instructions
        self._timings = timings
        self._live_bytes = 0
        self._paused_seconds = 0.0

    def pausing(self, yield_point: Callable[[], None]) -> Callable[[], None]:
        """Wrap a yield point so that its time does not count for the kernel that calls it."""

        def paused() -> None:
            start = time.perf_counter()
            yield_point()
            self._paused_seconds += time.perf_counter() - start

        return paused

    def kernel(self, position: int, kernel: Kernel) -> Kernel:
        """Wrap an instruction's kernel so that each call is recorded."""
        instruction = self._instructions[position]
        if instruction.primitive in ("constant", "result"):
            return kernel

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
            self._record((position,), instruction.primitive, seconds, nbytes)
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
                self._record((), "copy out", seconds, result.nbytes)
            return result

        return timed

    def _now(self) -> float:
        return time.perf_counter() - self._paused_seconds

    def _record(self, positions: tuple[int, ...], kind: str, seconds: float, nbytes: int) -> None:
        self._timings.append(Timing(positions, kind, seconds, nbytes, self._live_bytes))

    def _track(self, array: np.ndarray) -> None:
        while isinstance(array.base, np.ndarray):
            array = array.base
        if isinstance(array, np.ndarray):  # A NumPy scalar cannot be tracked.
            self._live_bytes += array.nbytes
            weakref.finalize(array, self._release, array.nbytes)

    def _release(self, nbytes: int) -> None:
        self._live_bytes -= nbytes
