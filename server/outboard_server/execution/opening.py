"""Opens a server's devices. A GPU is used only if it passes the self-test."""

import contextlib
import functools
import importlib.util
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

from outboard_kernels.backend import Backend, DeviceFailed
from outboard_kernels.cpu.backend import CpuBackend
from outboard_kernels.cuda.backend import CudaBackend
from outboard_kernels.cuda.driver import Driver
from outboard_protocol.errors import DeviceError
from outboard_server.execution.device import Device, Devices
from outboard_server.execution.selftest.checking import failures_of

logger = logging.getLogger("outboard")

DeviceChoice = Literal["auto", "cpu", "cuda"]
Gpus = Mapping[str, Callable[[], Driver]]  # a function that opens each GPU, by its name

_ADVICE = "`outboard doctor` says what to do, and with the device 'cpu' a server needs no GPU"
_NO_DEVICE = 100  # cudaErrorNoDevice


class NoGpu(DeviceError):
    """The machine has no GPU, or Outboard was installed without its CUDA libraries."""


def open_devices(
    choice: DeviceChoice, memory: int | None = None, data: Path | None = None
) -> tuple[Devices, str]:
    """Return the devices, and a sentence for the log on which they are and why."""
    backends: list[Backend] = [CpuBackend()]
    why = ""
    if choice != "cpu":
        try:
            backends = usable_backends(find_gpus(kernel_cache_in(data)))
        except NoGpu as error:
            if choice == "cuda":
                raise DeviceError(f"{error}. {_ADVICE}") from error
            why = f", because {error}"
    listed = ", ".join(f"{backend.name} ({backend.description})" for backend in backends)
    return Devices([Device(backend, memory) for backend in backends]), f"using {listed}{why}"


def kernel_cache_in(data: Path | None) -> Path:
    return (data or Path.home() / ".cache/outboard") / "kernels"


def find_gpus(kernel_cache: Path) -> Gpus:
    for library in ("cupy", "cudnn", "nvmath"):
        if not importlib.util.find_spec(library):
            raise NoGpu(
                f"no GPU can be used: {library} is not installed (it comes with Outboard's cuda12 "
                "and cuda13 extras)"
            )
    try:
        from cupy.cuda import runtime

        # Counting spares a machine without GPUs the slow import below. An outdated driver raises.
        count = runtime.getDeviceCount() if runtime.driverGetVersion() else 0
        if count:
            from outboard_kernels.cuda.cupy_driver import CupyDriver
    except Exception as error:  # Each CUDA library has error classes of its own.
        if getattr(error, "status", None) == _NO_DEVICE:
            raise NoGpu(f"no GPU can be used: {error}") from error
        raise _unusable(str(error)) from error
    if not count:
        raise NoGpu("no GPU can be used: the machine has no NVIDIA driver")
    return {f"cuda:{n}": functools.partial(CupyDriver, n, kernel_cache) for n in range(count)}


def usable_backends(gpus: Gpus) -> list[Backend]:
    """Return the GPUs that pass the self-test. If none does, raise rather than use the CPU."""
    backends: list[Backend] = []
    refusals = []
    for name, open_driver in gpus.items():
        try:
            backends.append(_tested(CudaBackend(open_driver())))
        except Exception as error:  # Each CUDA library has error classes of its own.
            refusals.append(f"{name}: {error}")
    if not backends:
        raise _unusable("; ".join(refusals))
    for refusal in refusals:
        logger.warning("a GPU is not used: %s", refusal)
    return backends


def _tested(backend: CudaBackend) -> CudaBackend:
    failure = next(failures_of(backend), None)
    if failure:
        with contextlib.suppress(DeviceFailed):  # The GPU may no longer respond.
            backend.trim()
        raise DeviceFailed(f"it failed the self-test of {failure.part}: {failure.cause}")
    backend.trim()
    return backend


def _unusable(why: str) -> DeviceError:
    return DeviceError(f"no GPU can be used: {why}. {_ADVICE}")
