"""Runs the self-test's samples on a GPU and on the CPU, and compares the results."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from outboard_kernels.agreement import disagreement, tolerance_for
from outboard_kernels.backend import (
    CompileLimitExceeded,
    DeviceFailed,
    GuardFailed,
    Requester,
    Timing,
)
from outboard_kernels.cpu.executable import CpuExecutable
from outboard_kernels.cuda.backend import CudaBackend
from outboard_kernels.cuda.compiling.pool import CORES
from outboard_kernels.dtypes import FLOATS
from outboard_kernels.program import Program, Spec
from outboard_server.execution.selftest.samples import guarded_update, samples


class Failure(NamedTuple):
    part: str
    cause: str


class _Wrong(Exception):
    """The GPU did the work, but its result or its behaviour was wrong."""


class _Compiled:
    def __init__(self, backend: CudaBackend, program: Program) -> None:
        self.program = program
        self.executable = backend.compile(program, Requester())
        block = self.executable.take_constants()
        self._constants = [] if block is None else [backend.upload(block)]

    def compare(self, seed: int, timings: list[Timing] | None = None) -> None:
        """Run the program on random arguments, on the GPU and the CPU, and raise if they differ."""
        program, rng = self.program, np.random.default_rng(seed)
        feeds = [_random(i.spec, rng) for i in program.instructions if i.primitive == "feed"]
        _, results = self.executable.run([*feeds, *self._constants], [], lambda: None, timings)
        _, references = CpuExecutable(program).run(feeds, [], lambda: None)
        for position, result, reference in zip(program.fetches, results, references, strict=True):
            tolerance = tolerance_for(result.dtype, program.tf32)
            if mistake := disagreement(result, reference, tolerance):
                raise _Wrong(f"in {program.instructions[position].primitive}, {mistake}")


def failures_of(backend: CudaBackend) -> Iterator[Failure]:
    """Yield each part of the self-test that the GPU fails. A full GPU raises MemoryError."""
    with ThreadPoolExecutor(CORES) as threads:  # Compiling takes most of the time.
        compiled = [(s, threads.submit(_Compiled, backend, s.program)) for s in samples()]
    for sample, future in compiled:
        replay = f"capture and replay, with {sample.part}"
        failure = _failure(sample.part, _check_commands, future, sample.library)
        if failure := failure or _failure(replay, _check_replay, future):
            yield failure
    if failure := _failure("updates in place, and guards", _check_guarded_update, backend):
        yield failure


def _failure(part: str, check: Callable[..., None], *arguments: object) -> Failure | None:
    try:
        check(*arguments)
    except GuardFailed:
        return Failure(part, "a guard refused a valid element")
    except (_Wrong, DeviceFailed, CompileLimitExceeded) as error:
        return Failure(part, str(error))
    return None


def _check_commands(compiled: Future[_Compiled], library: str) -> None:
    """Check a profiled run, which uses no CUDA graph and shows which commands the library ran."""
    timings: list[Timing] = []
    compiled.result().compare(0, timings)
    calls = sum(timing.kind == library for timing in timings)
    if library and calls < len(compiled.result().program.fetches):
        raise _Wrong(f"{library} has no engine that gives the right result")


def _check_replay(compiled: Future[_Compiled]) -> None:
    """Check three runs on new arguments: a plain one, one that is captured, and a replay."""
    for seed in (1, 2, 3):
        compiled.result().compare(seed)
    if not compiled.result().executable.graph_launches:
        raise _Wrong("the run could not be captured as a CUDA graph")


def _random(spec: Spec, rng: np.random.Generator) -> np.ndarray:
    if spec.dtype in FLOATS:
        return rng.uniform(-2, 2, spec.shape).astype(spec.dtype)
    return np.frombuffer(rng.bytes(spec.nbytes), spec.dtype).reshape(spec.shape)


def _check_guarded_update(backend: CudaBackend) -> None:
    executable = backend.compile(guarded_update(), Requester())
    table, marks = expected = np.arange(16, dtype=np.float32).reshape(2, 8)
    buffers = [backend.upload(array.copy()) for array in expected]
    for index in (1, 2, 3, 5, 8, 4):
        # The first run leaves its arguments alone, and updates copies.
        replaced = [None, None] if index == 1 else buffers
        run = functools.partial(executable.run, [*buffers, np.array(index)], replaced, lambda: None)
        if index < len(table):
            buffers = run()[0]
            table += table[index]
            marks[index] = index
        elif not _is_refused(run, index):
            raise _Wrong("an index that is out of range was not reported")
        for buffer, array in zip(buffers, expected, strict=True):
            if mistake := disagreement(backend.download(buffer), array, tolerance=0):
                raise _Wrong(mistake)


def _is_refused(run: Callable[[], object], element: int) -> bool:
    try:
        run()
    except GuardFailed as failure:
        return failure.element == element
    return False
