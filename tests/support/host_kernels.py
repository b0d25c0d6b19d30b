"""Compiles CUDA kernels twice: with NVRTC, to see that it takes them, and with g++, to run them.

Run as a module, it is the compiler's worker process for the stand-in GPU.
"""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import json
import os
import subprocess
from pathlib import Path

import numpy as np

from outboard_kernels.cuda.compiling import worker
from outboard_kernels.cuda.fixed import PRELUDE
from outboard_kernels.cuda.plan import THREADS

HAS_NVRTC = all(map(importlib.util.find_spec, ["cuda", "nvidia"]))

_HEADER = Path(__file__).with_name("host_gpu.h").read_text() + PRELUDE
_COMPILER = ["g++", "-std=c++20", "-O0", "-fPIC", "-ffp-contract=off", "-fvisibility=hidden"]
_COMPILER += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # as a GPU would
_COMPILER += ["-fno-exceptions"]
# This leaves libstdc++'s special functions out of <math.h>. They cost a quarter of each build.
_COMPILER += ["-D_GLIBCXX_BITS_SPECFUN_H"]
_LINKING = ["-shared", "-nodefaultlibs", "-lgcc", "-lm"]  # reading libstdc++ would double the time
_DEFAULT_CACHE = Path.home() / ".cache/outboard-tests/host-kernels"
_STACK_BYTES = 1 << 15
_stacks = np.empty(THREADS * _STACK_BYTES, np.uint8)


def host_binary(source):
    """The path of a library with the kernel, and whether its threads need stacks for barriers."""
    library = _cache() / f"{_digest(source)}.so"
    with _lock(library):
        if not library.exists():
            _compile(source, library)
    return json.dumps([str(library), "Group" in source or "exchange(" in source]).encode()


@functools.cache
def host_kernel(binary):
    """A function of a number of blocks and the arguments."""
    library, has_barriers = json.loads(binary)
    entry = ctypes.CDLL(library).launch
    entry.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long]
    stacks = _stacks.ctypes.data if has_barriers else None

    def launch(blocks, arguments):
        assert 0 < blocks < 2**31
        assert 8 * len(arguments) <= 4096, "CUDA's limit on parameters"
        values = np.array(arguments, np.int64)
        assert entry(blocks, THREADS, values.ctypes.data, stacks, _STACK_BYTES) == len(values)

    return launch


def _compile(source, library):
    if HAS_NVRTC:
        from outboard_kernels.cuda.compiling.nvrtc import compile_cubin

        compile_cubin(source, "sm_90")
    header = _cache() / "header.h"
    _build(library, f"{source}\nHOST_ENTRY", "-include", header, "-x", "c++", "-", *_LINKING)


@contextlib.contextmanager
def _lock(target):
    """Makes a second process wait for a file that one is building, and not build it too."""
    with target.with_suffix(".lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@functools.cache
def _cache():
    folder = Path(os.environ.get("OUTBOARD_TEST_KERNELS", _DEFAULT_CACHE)) / _digest(
        f"{_HEADER}{HAS_NVRTC}{_COMPILER}"
    )
    folder.mkdir(parents=True, exist_ok=True)
    with _lock(precompiled := folder / "header.h.gch"):
        if not precompiled.exists():
            (folder / "header.h").write_text(_HEADER)
            _build(precompiled, "", "-x", "c++-header", folder / "header.h")
    return folder


def _build(target, source, *arguments):
    unfinished = f"{target}.{os.getpid()}"
    command = [*_COMPILER, *arguments, "-o", unfinished]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stderr}\n{source}"
    Path(unfinished).replace(target)


if __name__ == "__main__":
    worker.serve(host_binary)
