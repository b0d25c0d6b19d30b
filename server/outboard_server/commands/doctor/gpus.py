"""Opens each GPU as a server would, runs the self-test on it, and measures its bandwidth."""

import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

from outboard_kernels.backend import Requester
from outboard_kernels.cuda.backend import CudaBackend
from outboard_kernels.cuda.driver import Driver
from outboard_kernels.dtypes import FLOAT32
from outboard_kernels.program import Instruction, Program, Spec
from outboard_protocol.errors import DeviceError
from outboard_protocol.findings import Finding, rate
from outboard_server.commands.doctor import installation
from outboard_server.execution.opening import find_gpus
from outboard_server.execution.selftest.checking import failures_of

REINSTALL = (
    "Install Outboard in a new virtual environment, with no CUDA library in LD_LIBRARY_PATH. If "
    "this stays, report it with all of this output."
)

_BANDWIDTH_BYTES = 128 << 20  # more than any card's cache holds
_SLOW_BYTES_PER_SECOND = 5e9  # less than eight lanes of PCIe 3 carry
_SHOWN_FAILURES = 5


def check_gpus(are_required: bool) -> Iterator[Finding]:
    driver, installed = installation.nvidia_driver(), installation.installed_versions()
    if not (are_required or driver or any(name.startswith("cupy") for name in installed)):
        fact = "there is no NVIDIA driver and no CUDA extra, so a server uses the CPU"
        advice = "If the machine has a GPU, install its driver and run this again."
        yield Finding("warning", "driver", fact, advice)
        return
    findings = [installation.check_driver(driver), installation.check_packages(installed, driver)]
    yield from findings
    if any(finding.verdict == "problem" for finding in findings):
        return
    # With an empty cache, the compiler is tested too.
    with tempfile.TemporaryDirectory() as kernel_cache:
        try:
            gpus = find_gpus(Path(kernel_cache))
        except DeviceError as error:
            yield Finding("problem", "packages", str(error.__cause__ or error), REINSTALL)
            return
        for name, open_driver in gpus.items():
            yield from check_gpu(name, open_driver)


def check_gpu(name: str, open_driver: Callable[[], Driver]) -> Iterator[Finding]:
    try:
        backend = CudaBackend(open_driver())
        room = backend.limit_memory(None)
        fact = f"{name} is {backend.description}, with {room / 2**30:.1f} GiB for tensors"
        yield Finding("ok", "card", fact)
        findings = _self_test(backend)
        yield from findings
        if findings[0].verdict == "ok":
            yield _bandwidth(backend)
    except MemoryError as error:
        advice = "End one of the programs that `nvidia-smi` shows on it."
        yield Finding("problem", "card", f"{name} is full: {error}", advice)
    except Exception as error:  # Each CUDA library has errors of its own.
        advice = "A server leaves this card out. `nvidia-smi` and `dmesg` may say what ails it."
        yield Finding("problem", "card", f"{name}: {error}", advice)


def _self_test(backend: CudaBackend) -> list[Finding]:
    start = time.monotonic()
    failures = list(failures_of(backend))
    if not failures:
        fact = f"{backend.name} computes as the CPU does ({time.monotonic() - start:.0f} s)"
        return [Finding("ok", "self-test", fact)]
    facts = [f"{backend.name} fails in {part}: {cause}" for part, cause in failures]
    if len(facts) > _SHOWN_FAILURES:
        facts[_SHOWN_FAILURES - 1 :] = [f"and in {len(facts) - _SHOWN_FAILURES + 1} more parts"]
    advice = (
        f"A server leaves this card out. Upgrade the driver, and undo any overclocking. {REINSTALL}"
    )
    findings = [Finding("problem", "self-test", fact) for fact in facts]
    return [*findings[:-1], findings[-1]._replace(advice=advice)]


def _bandwidth(backend: CudaBackend) -> Finding:
    spec = Spec(FLOAT32, (_BANDWIDTH_BYTES // FLOAT32.itemsize,))
    array = backend.empty_feed(spec.shape, spec.dtype)
    array.fill(1)
    buffer = backend.upload(array)
    load = Instruction("load", (), (("index", 0),), spec)
    negate = Program((load, Instruction("negative", (0,), (), spec)), (1,), (), overwrites=(0,))
    executable = backend.compile(negate, Requester())
    up = _best_seconds(lambda: backend.upload(array, buffer))
    down = _best_seconds(lambda: backend.download(buffer))
    within = _best_seconds(lambda: executable.run([buffer], [buffer], lambda: None))
    fact = (
        f"{rate(spec.nbytes, up)} to {backend.name}, {rate(spec.nbytes, down)} back, and "
        f"{rate(2 * spec.nbytes, within)} within it"
    )
    if spec.nbytes / up >= _SLOW_BYTES_PER_SECOND:
        return Finding("ok", "bandwidth", fact)
    advice = (
        "Unless the card is busy, it has too few PCIe lanes: compare Current with Max under Link "
        "Width in `nvidia-smi -q`, and move it to a slot with 16."
    )
    return Finding("warning", "bandwidth", fact, advice)


def _best_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=4))
