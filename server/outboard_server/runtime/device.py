"""A device: a back end, its memory and its turns, and the plans that have been made for it."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from outboard.errors import DeviceError, quoted
from outboard_kernels.backend import Backend, Executable
from outboard_kernels.cpu.backend import CpuBackend
from outboard_kernels.program import Program, Spec
from outboard_server.compiler.stretches import Stretch
from outboard_server.profiling.recorder import COMPILING, phase
from outboard_server.runtime.accounts import Account
from outboard_server.runtime.budget import Charge
from outboard_server.runtime.caches import ChargedCache
from outboard_server.runtime.residency import DeviceMemory
from outboard_server.runtime.turns import Turn, Turns

DeviceChoice = Literal["auto", "cpu", "cuda"]

_CACHE_BYTES = 512 << 20
_BYTES_PER_INSTRUCTION = 1000  # of Python objects, in the program and in its executable


@dataclass
class Compiled:
    stretch: Stretch
    executable: Executable
    charge: Charge
    seconds: float = math.inf  # that its last run took

    @functools.cached_property
    def store_specs(self) -> list[Spec]:
        program = self.stretch.program
        return [program.instructions[store].spec for store in program.stores]


class Device:
    def __init__(self, backend: Backend, memory: int | None = None) -> None:
        """`memory` caps the bytes that the server takes there."""
        self.backend = backend
        self.name = backend.name
        self.memory = DeviceMemory(backend, backend.limit_memory(memory))
        self.turns = Turns()
        self.on_fatal_error: Callable[[Exception], None] = lambda error: None
        self._by_program: ChargedCache[Compiled] = ChargedCache(_CACHE_BYTES)
        self._by_route: ChargedCache[Compiled] = ChargedCache(_CACHE_BYTES)

    def compile(self, stretch: Stretch, account: Account, turn: Turn) -> Compiled:
        """Equal programs share an executable, whichever graph or loop trip they come from."""
        if earlier := self._by_program.get(stretch.program):
            stretch = stretch._replace(program=earlier.stretch.program)
            return Compiled(stretch, earlier.executable, earlier.charge)
        charge = account.memory.charge(_nbytes(stretch.program), "the plan")
        with turn.set_aside(), phase(COMPILING):
            compiled = Compiled(stretch, self.backend.compile(stretch.program), charge)
        self._by_program.put(stretch.program, compiled, account, charge)
        return compiled

    def recall(self, route: Hashable) -> Compiled | None:
        """The stretch that an earlier run came to by the same route."""
        return self._by_route.get(route)

    def remember(self, route: Hashable, compiled: Compiled, account: Account) -> None:
        self._by_route.put(route, compiled, account, compiled.charge)

    def free_all(self) -> None:
        """When the driver has less than our budget says, as when another program took some."""
        self._by_program.forget()
        self._by_route.forget()
        self.memory.evict_idle()
        self.backend.trim()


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

    def named(self, name: str) -> Device:
        if name not in self._by_name:
            raise DeviceError(f"the server has no {quoted(name)}, only {', '.join(self._by_name)}")
        return self._by_name[name]


def _nbytes(program: Program) -> int:
    constants = sum(i.spec.nbytes for i in program.instructions if i.primitive == "constant")
    return constants + _BYTES_PER_INSTRUCTION * len(program.instructions)


def open_devices(
    choice: DeviceChoice, memory: int | None = None, data: Path | None = None
) -> tuple[Devices, str]:
    """The devices, and a sentence on which they are and why."""
    backends: list[Backend] = [CpuBackend()]
    why = ""
    if choice != "cpu":
        try:
            backends = _open_gpus((data or Path.home() / ".cache/outboard") / "kernels")
        except DeviceError as error:
            if choice == "cuda":
                raise
            why = f", because {error}"
    listed = ", ".join(f"{backend.name} ({backend.description})" for backend in backends)
    return Devices([Device(backend, memory) for backend in backends]), f"using {listed}{why}"


def _open_gpus(kernel_cache: Path) -> list[Backend]:
    try:
        import cupy

        count = cupy.cuda.runtime.getDeviceCount()  # fails with the reason, before larger imports
        from outboard_kernels.cuda.backend import CudaBackend
        from outboard_kernels.cuda.cupy_driver import CupyDriver

        return [CudaBackend(CupyDriver(index, kernel_cache)) for index in range(count)]
    except ModuleNotFoundError as error:
        raise DeviceError(
            f"no GPU can be used: {error.name} is not installed (it comes with Outboard's "
            "cuda12 and cuda13 extras)"
        ) from error
    except Exception as error:  # each CUDA library has errors of its own
        raise DeviceError(f"no GPU can be used: {error}") from error
