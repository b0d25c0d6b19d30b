"""A device: a back end, and the plans that have been made for it."""

import threading
from collections.abc import Hashable
from typing import Literal, NamedTuple

from cachetools import LRUCache

from outboard.errors import DeviceError, quoted
from outboard_kernels.backend import Backend, Executable
from outboard_kernels.cpu.backend import CpuBackend
from outboard_kernels.program import Program
from outboard_server.compiler.stretches import Stretch

DeviceChoice = Literal["auto", "cpu", "cuda"]

_CACHE_BYTES = 512 << 20
_MAX_CACHE_ENTRIES = 1024
_BYTES_PER_INSTRUCTION = 1000  # of Python objects, in the program and in its executable


class Compiled(NamedTuple):
    stretch: Stretch
    executable: Executable


class Device:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._lock = threading.Lock()
        self._by_program: LRUCache[Program, Compiled] = LRUCache(_CACHE_BYTES, _weight)
        self._by_route: LRUCache[Hashable, Compiled] = LRUCache(_CACHE_BYTES, _weight)

    def compile(self, stretch: Stretch) -> Compiled:
        """Equal programs share an executable, whichever graph or loop trip they come from."""
        with self._lock:
            earlier = self._by_program.get(stretch.program)
        if earlier:
            return Compiled(stretch._replace(program=earlier.stretch.program), earlier.executable)
        compiled = Compiled(stretch, self.backend.compile(stretch.program))
        with self._lock:
            self._by_program[stretch.program] = compiled
        return compiled

    def recall(self, route: Hashable) -> Compiled | None:
        """The stretch that an earlier run came to by the same route."""
        with self._lock:
            return self._by_route.get(route)

    def remember(self, route: Hashable, compiled: Compiled) -> None:
        with self._lock:
            self._by_route[route] = compiled


class Devices:
    """A server's default device and, if that is a GPU, the CPU beside it."""

    def __init__(self, default: Device) -> None:
        self.default = default
        self._by_name = {"cpu": Device(CpuBackend()), default.backend.name: default}

    def names(self) -> list[str]:
        return list(self._by_name)

    def named(self, name: str) -> Device:
        """The empty name is the default's."""
        if name and name not in self._by_name:
            raise DeviceError(f"the server has no {quoted(name)}, only {', '.join(self._by_name)}")
        return self._by_name.get(name, self.default)


def _weight(compiled: Compiled) -> int:
    instructions = compiled.stretch.program.instructions
    constants = sum(i.spec.nbytes for i in instructions if i.primitive == "constant")
    return cache_weight(constants + _BYTES_PER_INSTRUCTION * len(instructions), _CACHE_BYTES)


def cache_weight(nbytes: int, capacity: int) -> int:
    """Bounds a cache's entries in number as well as in bytes, yet lets any single one in."""
    return min(capacity, max(nbytes, capacity // _MAX_CACHE_ENTRIES))


def open_device(choice: DeviceChoice) -> tuple[Device, str]:
    """The device, and a sentence on which it is and why."""
    backend: Backend = CpuBackend()
    why = ""
    if choice != "cpu":
        try:
            backend = _open_gpu()
        except DeviceError as error:
            if choice == "cuda":
                raise
            why = f", because {error}"
    return Device(backend), f"using {backend.name} ({backend.description}){why}"


def _open_gpu() -> Backend:
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()  # fails with the reason, before larger imports
        from outboard_kernels.cuda.backend import CudaBackend
        from outboard_kernels.cuda.cupy_driver import CupyDriver

        return CudaBackend(CupyDriver())
    except ModuleNotFoundError as error:
        raise DeviceError(
            f"no GPU can be used: {error.name} is not installed (it comes with Outboard's "
            "cuda12 and cuda13 extras)"
        ) from error
    except Exception as error:  # each CUDA library has errors of its own
        raise DeviceError(f"no GPU can be used: {error}") from error
