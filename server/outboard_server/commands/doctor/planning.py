"""Runs the parts of the self-test that need no GPU: the real compiler and cuDNN's real planner."""

import functools
import importlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from outboard_kernels.backend import CompileLimitExceeded, DeviceFailed, Requester
from outboard_kernels.cuda import planner
from outboard_kernels.cuda.cards import MIN_CAPABILITY, require_supported
from outboard_kernels.cuda.compiling.compiler import Compiler
from outboard_kernels.cuda.driver import Engine
from outboard_kernels.cuda.executable import kernel_sources
from outboard_kernels.cuda.plan import Gemm, Problem
from outboard_kernels.cuda.trial import Trial
from outboard_kernels.cuda.tuning import plan_with_engines
from outboard_protocol.findings import Finding
from outboard_server.commands.doctor import installation
from outboard_server.commands.doctor.gpus import REINSTALL
from outboard_server.execution.selftest.samples import guarded_update, huge_sum, samples

_SHOWN_CHARACTERS = 400  # of a compiler's log


class _UnknownCard(Exception):
    """The architecture is mistyped, or newer than the compiler."""


def check_plans(capability: int) -> Iterator[Finding]:
    try:
        require_supported(f"sm_{capability}", capability)
    except DeviceFailed as error:
        yield Finding("problem", "card", str(error), "Serve on a newer card, or on the CPU.")
        return
    yield (packages := installation.check_packages(installation.installed_versions(), None))
    if packages.verdict != "ok":
        return
    try:
        yield _attempt("kernels", _compile_kernels, capability)
    except _UnknownCard as error:
        advice = "`nvidia-smi --query-gpu=compute_cap --format=csv` gives a card's architecture."
        yield Finding("problem", "card", str(error), advice)
        return
    yield _attempt("libraries", _load_libraries)
    yield _attempt("cuDNN", _plan_convolutions, capability)


def every_kind_of_kernel() -> set[str]:
    """Return the sources of the self-test's kernels, and of the kinds that it cannot run."""
    programs = [*(sample.program for sample in samples()), guarded_update(), huge_sum()]
    plans = list(map(planner.plan, programs))
    trials = (Trial(p) for plan in plans for p in plan.problems if not isinstance(p, Gemm))
    return {s for plan in plans for s in kernel_sources(plan)}.union(*(t.sources for t in trials))


def _attempt(subject: str, check: Callable[..., str], *arguments: int) -> Finding:
    try:
        return Finding("ok", subject, check(*arguments))
    except _UnknownCard:
        raise
    except Exception as error:  # Each CUDA library has errors of its own, also on import.
        is_ours = isinstance(error, DeviceFailed | CompileLimitExceeded)
        fact = str(error) if is_ours else f"{type(error).__name__}: {error}"
        return Finding("problem", subject, fact[:_SHOWN_CHARACTERS], REINSTALL)


def _compile_kernels(capability: int) -> str:
    from outboard_kernels.cuda.compiling import nvrtc

    if capability not in (known := nvrtc.capabilities()):
        listed = ", ".join(f"sm_{n}" for n in known if n >= MIN_CAPABILITY)
        raise _UnknownCard(f"NVRTC {nvrtc.version()} does not know sm_{capability}, only {listed}")
    with tempfile.TemporaryDirectory() as empty_cache:
        compiler = Compiler.for_gpu(f"sm_{capability}", Path(empty_cache))
        binaries = compiler.compile(every_kind_of_kernel(), Requester())
    return f"NVRTC {nvrtc.version()} compiles all {len(binaries)} kinds for sm_{capability}"


def _load_libraries() -> str:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    load_nvidia_dynamic_lib("cublas")
    importlib.import_module("outboard_kernels.cuda.cupy_driver")
    return "CuPy and cuBLAS load; they can do no more without a GPU"


def _plan_convolutions(capability: int) -> str:
    from outboard_kernels.cuda.cudnn import Cudnn, version

    cudnn = Cudnn.without_gpu(capability)
    refusals: list[str] = []

    def engine_for(problem: Problem) -> Engine | None:
        try:
            return None if isinstance(problem, Gemm) else next(cudnn.engines(problem), None)
        except DeviceFailed as refusal:
            refusals.append(str(refusal))
            return None

    count = 0
    for sample in samples():
        if sample.library == "cuDNN":
            plan = functools.partial(planner.plan, sample.program)
            _, engines = plan_with_engines(plan, engine_for)
            if len(engines) < len(sample.program.fetches):
                raise DeviceFailed(": ".join([f"{sample.part} has no engine", *refusals[-1:]]))
            count += len(engines)
    return f"version {version()} plans all {count} kinds of convolution for sm_{capability}"
