"""A device: a back end, its memory and its turns, and the plans that have been made for it."""

import functools
import math
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from outboard_kernels.backend import Backend, CompileLimitExceeded, Executable, Requester
from outboard_kernels.cpu.backend import CpuBackend
from outboard_kernels.program import Program, Spec
from outboard_protocol.errors import DeviceError, LimitError, quoted
from outboard_server.compiler.segments import Segment
from outboard_server.execution.profiling.recorder import COMPILING, phase
from outboard_server.execution.quotas.accounts import Account
from outboard_server.execution.quotas.budget import Budget, Kind
from outboard_server.execution.quotas.caches import ChargedCache
from outboard_server.execution.residency import DeviceMemory, ManagedTensor
from outboard_server.execution.scheduling.time_slices import Scheduler, TimeSlice

_CACHE_BYTES = 512 << 20
_BYTES_PER_INSTRUCTION = 1000  # of Python objects, in the program and in its executable


@dataclass
class CompiledSegment:
    segment: Segment
    executable: Executable
    constants: ManagedTensor | None  # the executable's last argument
    seconds: float = math.inf  # that its last run took

    @functools.cached_property
    def store_specs(self) -> list[Spec]:
        program = self.segment.program
        return [program.instructions[store].spec for store in program.stores]

    @functools.cached_property
    def fetch_bytes(self) -> int:
        program = self.segment.program
        return sum(program.instructions[fetch].spec.nbytes for fetch in program.fetches)


class Device:
    def __init__(self, backend: Backend, memory: int | None = None) -> None:
        """`memory` caps the bytes that the server takes there."""
        self.backend = backend
        self.name = backend.name
        self.memory = DeviceMemory(backend, backend.limit_memory(memory))
        self.scheduler = Scheduler()
        self._by_program: ChargedCache[CompiledSegment] = ChargedCache(_CACHE_BYTES)
        self._by_key: ChargedCache[CompiledSegment] = ChargedCache(_CACHE_BYTES)

    def compile(
        self, segment: Segment, plan_key: Hashable | None, account: Account, time_slice: TimeSlice
    ) -> CompiledSegment:
        """Equal programs share an executable, whichever graph or loop trip they come from."""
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
                self._by_key.put(plan_key, compiled, charge)
        return compiled

    def recall(self, plan_key: Hashable) -> CompiledSegment | None:
        """The segment that an earlier run came to by the same route."""
        return self._by_key.get(plan_key)

    def forget_plans(self, budget: Budget | None = None) -> None:
        """Drop the plans that count in a budget, or all."""
        self._by_program.forget(budget)
        self._by_key.forget(budget)

    def free_all(self) -> None:
        """When the driver has less than our budget says, as when another program took some."""
        self.forget_plans()
        self.memory.evict_idle()
        self.backend.trim()

    def _compile_anew(self, segment: Segment, time_slice: TimeSlice) -> CompiledSegment:
        try:
            with phase(COMPILING):
                executable = self._executable(
                    segment.program, _SlicedRequester(time_slice, self.memory)
                )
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

    def waiting(self) -> AbstractContextManager[object]:
        return self._time_slice.set_aside()

    def reserve(self, nbytes: int) -> AbstractContextManager[object]:
        time_slice = self._time_slice
        return time_slice.wait_for(
            lambda: self._memory.reserve([], nbytes, time_slice.expect_delay)
        )


class Devices:
    """A server's GPUs and its CPU. Workspaces live on the GPUs, if there are any."""

    def __init__(self, homes: Sequence[Device]) -> None:
        self.homes = list(homes)
        self._by_name = {"cpu": Device(CpuBackend())} | {device.name: device for device in homes}

    @property
    def default(self) -> Device:
        return self.homes[0]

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
