"""Compiles CUDA source to cubins with NVRTC, and caches them on disk. It needs no GPU.

CuPy's own compiler will not do: it flushes subnormal numbers to zero, and never unloads a kernel.
"""

import contextlib
import hashlib
from pathlib import Path

from cuda.bindings import nvrtc

from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda.fixed import PRELUDE

_OPTIONS = (
    "--std=c++17",
    # Contracting a * b + c would make a result depend on what it was fused with.
    "--fmad=false",
    # Every function runs on the GPU, so the source marks none of them. Without this option,
    # NVRTC before 13.2 takes even a kernel's own generic lambda for a function of the host.
    "-default-device",
)
_KEPT_KERNELS = 20_000  # of some 30 KB each
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def version() -> str:
    _, major, minor = nvrtc.nvrtcVersion()
    return f"{major}.{minor}"


def capabilities() -> list[int]:
    """Return the compute capabilities that NVRTC can compile for, with 90 for sm_90."""
    return list(nvrtc.nvrtcGetSupportedArchs()[1])


def compile_cubin(source: str, architecture: str) -> bytes:
    """Compile the prelude and a kernel's source, for an architecture such as "sm_90"."""
    options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={architecture}")]
    _, program = nvrtc.nvrtcCreateProgram((PRELUDE + source).encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceFailed(f"NVRTC refused a kernel: {log[:-1].decode()}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class KernelCache:
    """Cubins in a folder. One that is missing or damaged is compiled; a failed write is ignored."""

    def __init__(self, folder: Path, architecture: str) -> None:
        self._folder = folder
        self._architecture = architecture
        self._setting = f"{version()} {architecture} {_OPTIONS} {PRELUDE}"
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            by_age = sorted(folder.glob("*.cubin"), key=lambda path: -path.stat().st_mtime)
            for path in by_age[_KEPT_KERNELS:]:
                path.unlink()

    def cubin(self, source: str) -> bytes:
        path = self._folder / f"{_checksum((self._setting + source).encode()).hex()}.cubin"
        with contextlib.suppress(OSError):
            kept = path.read_bytes()
            if kept[:_CHECKSUM_BYTES] == _checksum(cubin := kept[_CHECKSUM_BYTES:]):
                return cubin
        cubin = compile_cubin(source, self._architecture)
        with contextlib.suppress(OSError):
            path.write_bytes(_checksum(cubin) + cubin)
        return cubin


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
