"""A device: a back end, its memory and its turns, and the plans that have been made for it."""

import functools
import math
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from outboard.errors import DeviceError, LimitError, quoted
from outboard_kernels.backend import Backend, CompileLimitExceeded, Executable, Requester
from outboard_kernels.cpu.backend import CpuBackend
from outboard_kernels.program import Program, Spec
from outboard_server.compiler.stretches import Stretch
from outboard_server.execution.residency import DeviceMemory, Stored
from outboard_server.profiling.recorder import COMPILING, phase
from outboard_server.quotas.accounts import Account
from outboard_server.quotas.budget import Budget, Kind
from outboard_server.quotas.caches import ChargedCache
from outboard_server.scheduling.turns import Turn, Turns

_CACHE_BYTES = 512 << 20
_BYTES_PER_INSTRUCTION = 1000  # of Python objects, in the program and in its executable


@dataclass
class Compiled:
    stretch: Stretch
    executable: Executable
    constants: Stored | None  # the executable's last argument
    seconds: float = math.inf  # that its last run took

    @functools.cached_property
    def store_specs(self) -> list[Spec]:
        program = self.stretch.program
        return [program.instructions[store].spec for store in program.stores]

    @functools.cached_property
    def fetch_bytes(self) -> int:
        program = self.stretch.program
        return sum(program.instructions[fetch].spec.nbytes for fetch in program.fetches)


class Device:
    def __init__(self, backend: Backend, memory: int | None = None) -> None:
        """`memory` caps the bytes that the server takes there."""
        self.backend = backend
        self.name = backend.name
        self.memory = DeviceMemory(backend, backend.limit_memory(memory))
        self.turns = Turns()
        self._by_program: ChargedCache[Compiled] = ChargedCache(_CACHE_BYTES)
        self._by_route: ChargedCache[Compiled] = ChargedCache(_CACHE_BYTES)

    def compile(
        self, stretch: Stretch, route: Hashable | None, account: Account, turn: Turn
    ) -> Compiled:
        """Equal programs share an executable, whichever graph or loop trip they come from."""
        earlier, charge = self._by_program.share_charge(stretch.program) or (
            None,
            account.memory.charge(_nbytes(stretch.program), "the plan", Kind.CACHED),
        )
        with charge:
            if earlier:
                stretch = stretch._replace(program=earlier.stretch.program)
                compiled = Compiled(stretch, earlier.executable, earlier.constants)
            else:
                compiled = self._compile_anew(stretch, turn)
                self._by_program.put(stretch.program, compiled, charge)
            if route:
                self._by_route.put(route, compiled, charge)
        return compiled

    def recall(self, route: Hashable) -> Compiled | None:
        """The stretch that an earlier run came to by the same route."""
        return self._by_route.get(route)

    def forget_plans(self, budget: Budget | None = None) -> None:
        """Drop the plans that count in a budget, or all."""
        self._by_program.forget(budget)
        self._by_route.forget(budget)

    def free_all(self) -> None:
        """When the driver has less than our budget says, as when another program took some."""
        self.forget_plans()
        self.memory.evict_idle()
        self.backend.trim()

    def _compile_anew(self, stretch: Stretch, turn: Turn) -> Compiled:
        try:
            with phase(COMPILING):
                executable = self._executable(stretch.program, _InTurn(turn, self.memory))
        except CompileLimitExceeded as error:
            raise LimitError(f"{error}, and was stopped") from None
        block = executable.take_constants()
        return Compiled(stretch, executable, None if block is None else Stored(block))

    def _executable(self, program: Program, requester: Requester) -> Executable:
        try:
            return self.backend.compile(program, requester)
        except MemoryError:
            with requester.waiting():
                self.free_all()
        return self.backend.compile(program, requester)


class _InTurn(Requester):
    """A run that needs a program compiled, and shares the device with other users meanwhile."""

    def __init__(self, turn: Turn, memory: DeviceMemory) -> None:
        self.user = turn.user
        self._turn = turn
        self._memory = memory

    def checkpoint(self) -> None:
        self._turn.checkpoint()

    def waiting(self) -> AbstractContextManager[object]:
        return self._turn.set_aside()

    def reserve(self, nbytes: int) -> AbstractContextManager[object]:
        turn = self._turn
        return turn.wait_for(lambda: self._memory.reserve([], nbytes, turn.expect_delay))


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
