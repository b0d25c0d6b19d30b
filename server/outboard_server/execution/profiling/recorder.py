"""Records a profiled step: the time of each phase on the server, and of each kernel."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import numpy as np

from outboard_kernels.backend import Buffer, Executable, Timing
from outboard_kernels.program import Program, Spec
from outboard_protocol.v1.profile_pb2 import StepProfile
from outboard_server.execution.profiling.attribution import Operators

Phase = StepProfile.Phase
QUEUE, HOST = StepProfile.PHASE_QUEUE, StepProfile.PHASE_HOST
LOWERING, COMPILING = StepProfile.PHASE_LOWERING, StepProfile.PHASE_COMPILING

MAX_EVENTS = 50_000
_BYTES_PER_EVENT = 200


class Recorder:
    def __init__(self, by_operator: bool, pay_for: Callable[[int], None]) -> None:
        """`pay_for` is called with the record's growing size, and raises if that is too much."""
        self.by_operator = by_operator
        self._pay_for = pay_for
        self._profile = StepProfile()
        self._operators = Operators(self._profile)
        self._totals: defaultdict[Phase, float] = defaultdict(float)
        self._started_at = time.perf_counter()
        self._phase, self._since = HOST, 0.0
        self._kernels_end = 0.0

    @contextlib.contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        outer = self._switch_to(phase)
        try:
            yield
        finally:
            self._switch_to(outer)

    def run(
        self,
        device: str,
        program: Program,
        executable: Executable,
        arguments: Sequence[Buffer | np.ndarray],
        replaced: Sequence[Buffer | None],
        yield_point: Callable[[], None],
    ) -> tuple[list[Buffer], list[np.ndarray]]:
        """Call `executable.run`, and record its time and, if `by_operator`, its kernels."""
        timings: list[Timing] = []
        resumed_at: dict[int, float] = {}  # by the number of the kernel that came next

        def noted_yield_point() -> None:
            yield_point()
            resumed_at[len(timings)] = self._now()

        with self.phase(StepProfile.PHASE_DEVICE):
            resumed_at[0] = self._now()
            if self.by_operator:
                results = executable.run(arguments, replaced, noted_yield_point, timings)
            else:
                results = executable.run(arguments, replaced, yield_point)
        profile = self._profile
        profile.device, profile.stretches = device, profile.stretches + 1
        profile.peak_bytes = max(profile.peak_bytes, executable.peak_bytes)
        if self.by_operator:
            with self.phase(StepProfile.PHASE_PROFILING):
                for number, timing in enumerate(timings):
                    yield_point()
                    self._add_kernel(program, timing, resumed_at.get(number, 0))
                self._pay_for(self._operators.nbytes + self._events() * _BYTES_PER_EVENT)
        return results

    def note_host_gather(self, parts: Sequence[Spec]) -> None:
        self._profile.host_gather_bytes += sum(part.nbytes for part in parts)

    def finish(self) -> StepProfile:
        self._switch_to(self._phase)
        for phase, seconds in sorted(self._totals.items()):
            self._profile.totals.add(phase=phase, seconds=seconds)
        return self._profile

    def _switch_to(self, phase: Phase) -> Phase:
        """Start a phase, and return the one that this ends."""
        ended, start, now = self._phase, self._since, self._now()
        self._phase, self._since = phase, now
        self._totals[ended] += now - start
        if self.by_operator and self._has_room():
            self._profile.spans.add(phase=ended, start=start, end=now)
        return ended

    def _add_kernel(self, program: Program, timing: Timing, earliest: float) -> None:
        operators = self._operators.credit(program, timing)
        start = max(self._kernels_end, earliest)
        self._kernels_end = start + timing.seconds
        if self._has_room():
            self._profile.kernels.add(
                kind=timing.kind,
                operators=operators,
                start=start,
                end=self._kernels_end,
                written_bytes=timing.nbytes,
                live_bytes=timing.live_bytes,
            )

    def _has_room(self) -> bool:
        self._profile.is_cut_short = self._events() >= MAX_EVENTS
        return not self._profile.is_cut_short

    def _events(self) -> int:
        return len(self._profile.spans) + len(self._profile.kernels)

    def _now(self) -> float:
        return time.perf_counter() - self._started_at


current_recorder: ContextVar[Recorder | None] = ContextVar("current_recorder", default=None)


def phase(phase: Phase) -> contextlib.AbstractContextManager[None]:
    """Count a block's time for this phase, if the current step is being profiled."""
    recorder = current_recorder.get()
    return recorder.phase(phase) if recorder else contextlib.nullcontext()
