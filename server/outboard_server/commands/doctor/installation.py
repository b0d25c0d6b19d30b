"""Checks NVIDIA's driver, and that the installed packages suit it."""

import ctypes
import importlib.metadata
from collections.abc import Mapping
from typing import NamedTuple

from outboard_protocol.findings import Finding

_CUDA_VERSIONS = (12, 13)  # Each has an extra in pyproject.toml.
_NO_DEVICE = 100  # CUDA's status
_GET_A_DRIVER = (
    "Install NVIDIA's driver: 580 or later, or for the cuda12 extra 525. A container needs "
    "NVIDIA's Container Toolkit on its host, and `--gpus all`. To serve on the CPU, give "
    "`--device cpu`."
)


class NvidiaDriver(NamedTuple):
    cuda: tuple[int, int]  # the newest version of CUDA that it runs
    status: int  # what `cuInit` returned


def nvidia_driver() -> NvidiaDriver | None:
    """Query the driver, if there is one, without CuPy: which CuPy to install depends on it."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return NvidiaDriver((version.value // 1000, version.value % 1000 // 10), library.cuInit(0))


def installed_versions() -> dict[str, str]:
    return {
        package.name.lower().replace("_", "-"): package.version
        for package in importlib.metadata.distributions()
    }


def check_driver(driver: NvidiaDriver | None) -> Finding:
    if driver is None:
        return Finding("problem", "driver", "no NVIDIA driver is installed", _GET_A_DRIVER)
    fact = f"NVIDIA's driver runs CUDA up to {driver.cuda[0]}.{driver.cuda[1]}"
    if driver.cuda[0] < min(_CUDA_VERSIONS):
        return Finding("problem", "driver", f"{fact}, and Outboard needs 12", _GET_A_DRIVER)
    if driver.status == _NO_DEVICE:
        advice = (
            "See that `nvidia-smi` lists a card, and that CUDA_VISIBLE_DEVICES does not hide it."
        )
        return Finding("problem", "driver", f"{fact}, but finds no card", advice)
    if driver.status:
        advice = (
            "If the driver has just been upgraded, reboot. Otherwise `nvidia-smi` may say more."
        )
        fact = f"{fact}, but fails to start, with CUDA's error {driver.status}"
        return Finding("problem", "driver", fact, advice)
    return Finding("ok", "driver", fact)


def check_packages(installed: Mapping[str, str], driver: NvidiaDriver | None) -> Finding:
    newest = max(_CUDA_VERSIONS) if driver is None else driver.cuda[0]
    best = max((cuda for cuda in _CUDA_VERSIONS if cuda <= newest), default=min(_CUDA_VERSIONS))
    install = f"run `pip install '.[cuda{best}]'` in Outboard's folder."
    afresh = f"Make a new virtual environment, and {install}"

    def problem(fact: str, advice: str) -> Finding:
        return Finding("problem", "packages", fact, advice)

    present = [cuda for cuda in _CUDA_VERSIONS if f"cupy-cuda{cuda}x" in installed]
    if not present:
        return problem("the packages for a GPU are not installed", f"To get them, {install}")
    if len(present) > 1:
        return problem("CuPy for CUDA 12 and CuPy for CUDA 13 have overwritten each other", afresh)
    (cuda,) = present
    if cuda > best:
        return problem(f"the packages are for CUDA {cuda}, which this driver does not run", afresh)
    needed = [f"cupy-cuda{cuda}x", "cuda-bindings", f"nvidia-cudnn-cu{cuda}"]
    needed += ["nvidia-cudnn-frontend", "nvmath-python"]
    if missing := [name for name in needed if name not in installed]:
        advice = f"Run `pip install '.[cuda{cuda}]'` in Outboard's folder."
        return problem(f"missing: {', '.join(missing)}", advice)
    if not installed["cuda-bindings"].startswith(f"{cuda}."):
        fact = f"CuPy is for CUDA {cuda}, but cuda-bindings is {installed['cuda-bindings']}"
        return problem(fact, afresh)
    if sum(f"nvidia-cudnn-cu{other}" in installed for other in _CUDA_VERSIONS) > 1:
        return problem(
            "cuDNN for CUDA 12 and cuDNN for CUDA 13 have overwritten each other", afresh
        )
    return Finding("ok", "packages", ", ".join(f"{name} {installed[name]}" for name in needed))
