"""A device: a back end with its memory, its scheduler and the plans that were made for it."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence

from outboard_kernels.backend import Backend, CompileLimitExceeded, Executable, Requester
from outboard_kernels.cpu.backend import CpuBackend
from outboard_kernels.program import Program
from outboard_protocol.errors import DeviceError, LimitError, quoted
from outboard_server.compiler.segments import Segment
from outboard_server.execution.profiling.recorder import COMPILING, phase
from outboard_server.execution.quotas.accounts import Account
from outboard_server.execution.quotas.budget import Budget, Kind
from outboard_server.execution.quotas.caches import ChargedCache
from outboard_server.execution.residency import DeviceMemory, ManagedTensor
from outboard_server.execution.scheduling.time_slices import Scheduler, TimeSlice

_CACHE_BYTES = 512 << 20
_BYTES_PER_INSTRUCTION = 1000  # Python's objects take this, in the program and in its executable.


class CompiledSegment:
    """A segment with its executable, and what each run of it needs to know."""

    def __init__(
        self, segment: Segment, executable: Executable, constants: ManagedTensor | None
    ) -> None:
        self.segment = segment
        self.executable = executable
        self.constants = constants  # the executable's last argument
        self.is_last = segment.is_last
        self.seconds = math.inf  # how long its last run took
        program = segment.program
        self.store_specs = [program.instructions[store].spec for store in program.stores]
        self.fetch_bytes = sum(program.instructions[i].spec.nbytes for i in program.fetches)


class Device:
    def __init__(self, backend: Backend, memory: int | None = None) -> None:
        """`memory` caps the bytes that the server takes there."""
        self.backend = backend
        self.name = backend.name
        self.memory = DeviceMemory(backend, backend.limit_memory(memory))
        self.scheduler = Scheduler()
        self.plans: ChargedCache[CompiledSegment] = ChargedCache(_CACHE_BYTES)  # by plan cache key
        self._by_program: ChargedCache[CompiledSegment] = ChargedCache(_CACHE_BYTES)

    def compile(
        self, segment: Segment, plan_key: Hashable | None, account: Account, time_slice: TimeSlice
    ) -> CompiledSegment:
        """Compile and cache a segment. Equal programs share an executable, from whatever graph."""
        earlier, charge = self._by_program.share_charge(segment.program) or (
            None,
            account.memory.charge(_nbytes(segment.program), "the plan", Kind.CACHED),
        )
        with charge:
            if earlier:
                segment = segment._replace(program=earlier.segment.program)
                compiled = CompiledSegment(segment, earlier.executable, earlier.constants)
            else:
                compiled = self._compile_anew(segment, time_slice)
                self._by_program.put(segment.program, compiled, charge)
            if plan_key:
                self.plans.put(plan_key, compiled, charge)
        return compiled

    def forget_plans(self, budget: Budget | None = None) -> None:
        """Drop the plans that count in a budget, or all."""
        self._by_program.forget(budget)
        self.plans.forget(budget)

    def free_all(self) -> None:
        """Free all that can be freed, for when another program has taken memory of our budget."""
        self.forget_plans()
        self.memory.evict_idle()
        self.backend.trim()

    def _compile_anew(self, segment: Segment, time_slice: TimeSlice) -> CompiledSegment:
        requester = _SlicedRequester(time_slice, self.memory)
        try:
            with phase(COMPILING):
                executable = self._executable(segment.program, requester)
        except CompileLimitExceeded as error:
            raise LimitError(f"{error}, and was stopped") from None
        block = executable.take_constants()
        return CompiledSegment(segment, executable, None if block is None else ManagedTensor(block))

    def _executable(self, program: Program, requester: Requester) -> Executable:
        try:
            return self.backend.compile(program, requester)
        except MemoryError:
            with requester.waiting():
                self.free_all()
        return self.backend.compile(program, requester)


class _SlicedRequester(Requester):
    """A run that needs a program compiled, and shares the device with other users meanwhile."""

    def __init__(self, time_slice: TimeSlice, memory: DeviceMemory) -> None:
        self.user = time_slice.user
        self._time_slice = time_slice
        self._memory = memory

    def yield_point(self) -> None:
        self._time_slice.yield_point()

    def waiting(self) -> contextlib.AbstractContextManager[object]:
        return self._time_slice.set_aside()

    @contextlib.contextmanager
    def reserve(self, nbytes: int) -> Iterator[None]:
        while not (reservation := self._memory.reserve([], nbytes, self._time_slice.expect_delay)):
            self._time_slice.wait_for_memory()
        try:
            yield
        finally:
            reservation.release()


class Devices:
    """A server's GPUs and its CPU. Workspaces live on the GPUs, if there are any."""

    def __init__(self, homes: Sequence[Device]) -> None:
        self.homes = list(homes)  # those on which workspaces live
        self.default = homes[0]
        self._by_name = {"cpu": Device(CpuBackend())} | {device.name: device for device in homes}

    def all(self) -> list[Device]:
        return list(self._by_name.values())

    def bytes_on_gpus(self) -> int:
        gpus = (device for device in self.homes if device.backend.has_own_memory)
        return sum(device.memory.resident_bytes() for device in gpus)

    def named(self, name: str) -> Device:
        if name not in self._by_name:
            raise DeviceError(f"the server has no {quoted(name)}, only {', '.join(self._by_name)}")
        return self._by_name[name]


def _nbytes(program: Program) -> int:
    constants = sum(i.spec.nbytes for i in program.instructions if i.primitive == "constant")
    return constants + _BYTES_PER_INSTRUCTION * len(program.instructions)
