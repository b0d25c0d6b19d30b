"""The hardware and the versions that a run's figures belong to."""

import contextlib
import importlib.metadata
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

_PACKAGES = (
    "outboard", "numpy", "grpcio", "protobuf", "torch", "transformers", "onnx", "onnxruntime",
    "cupy-cuda12x", "cupy-cuda13x", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13",
)  # fmt: skip


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def hardware() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(models, platform.machine()),
        "cores": len(cores()),
        "memory": psutil.virtual_memory().total,
        "gpus": _gpus(),
        "system": platform.platform(),
    }


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def peak_memory(process: int) -> int:
    """The most bytes that the process has had resident."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def resident_memory(process: int) -> int:
    return psutil.Process(process).memory_info().rss


@contextlib.contextmanager
def confined_to(count: int) -> Iterator[None]:
    """Keep this process's threads, and the processes that it starts, on the first few cores."""
    allowed = cores()
    try:
        _set_affinity(allowed[:count])
        yield
    finally:
        _set_affinity(allowed)


def _set_affinity(allowed: list[int]) -> None:
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, allowed)


def _gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, timeout=30)
    return [] if done.returncode else done.stdout.splitlines()
