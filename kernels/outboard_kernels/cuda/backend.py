"""Runs plans on a GPU: step by step at first, and as one CUDA graph once they repeat."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from cachetools import LRUCache

from outboard_kernels import dtypes
from outboard_kernels.backend import Buffer, DeviceFailed, GuardFailed, Timing
from outboard_kernels.cpu.memory import require_host_memory
from outboard_kernels.cuda import planner
from outboard_kernels.cuda.driver import Driver, Memory
from outboard_kernels.cuda.plan import Convolve, Gemm, Launch, Plan, Pointer, Step, Transfer
from outboard_kernels.program import Program, Spec

# A plan meets several sets of addresses if workspaces share it, or a loop's buffers alternate.
_CAPTURES_PER_PLAN = 16

Locate = Callable[[Pointer], int]


class CudaBackend:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.name = driver.name
        self.description = driver.description
        self._lock = threading.Lock()
        self._arena: Memory | None = None
        self._arena_bytes = 0

    def upload(self, array: np.ndarray, replaced: Buffer | None = None) -> Buffer:
        with self.exclusive():
            buffer = self.buffer(Spec(array.dtype, array.shape), replaced)
            self.driver.write(buffer.memory.ptr, array)
        return buffer

    def download(self, buffer: Buffer) -> np.ndarray:
        with self.exclusive():
            (array,) = _host_arrays([buffer.spec])
            self.driver.read(buffer.memory.ptr, array)
        return array

    def compile(self, program: Program) -> "CudaExecutable":
        return CudaExecutable(self, planner.plan(program))

    def limit_memory(self, nbytes: int | None) -> int:
        with self.exclusive():
            return self.driver.limit_memory(nbytes)

    def trim(self) -> None:
        with self.exclusive():
            self._arena = None
            self.driver.trim()

    def is_usable(self) -> bool:
        try:
            with self.exclusive():
                self.driver.synchronize()
        except DeviceFailed:
            return False
        return True

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the stream and the arena. The methods below need it."""
        with self._lock, self.driver.current():
            yield

    def buffer(self, spec: Spec, replaced: Buffer | None) -> Buffer:
        """Memory for a new value. Keeping the old address keeps captured graphs valid."""
        if replaced is not None and replaced.spec == spec:
            return replaced
        try:
            return Buffer(spec, self.driver.allocate(spec.nbytes))
        except MemoryError:
            self._arena = None  # which an earlier plan may have grown beyond present needs
            return Buffer(spec, self.driver.allocate(spec.nbytes))

    def arena(self, nbytes: int) -> int:
        """The address of scratch memory that all plans share, grown to at least `nbytes`."""
        if self._arena is None or nbytes > self._arena_bytes:
            self._arena = None  # first, so that the old and the new need not both fit
            self._arena, self._arena_bytes = self.driver.allocate(nbytes), nbytes
        return self._arena.ptr


class CudaExecutable:
    def __init__(self, backend: CudaBackend, plan: Plan) -> None:
        self._backend = backend
        self._plan = plan
        self._graphs: LRUCache[tuple[int, ...], Callable[[], None] | None] = LRUCache(
            _CAPTURES_PER_PLAN
        )
        driver = backend.driver
        with backend.exclusive():
            problems = {step.problem for step in plan.steps if isinstance(step, Convolve)}
            engines = {problem: driver.convolution(problem) for problem in problems}
            self._engines = {problem: engine for problem, engine in engines.items() if engine}
            self._steps = [
                step.direct if isinstance(step, Convolve) and not engines[step.problem] else step
                for step in plan.steps
            ]
            self._constants = driver.allocate(len(plan.constants))
            driver.write(self._constants.ptr, np.frombuffer(plan.constants, np.uint8))
        sources = list({step.source: 0 for step in self._steps if isinstance(step, Launch)})
        with driver.current():  # it takes seconds, and needs no stream
            self._kernels = dict(zip(sources, driver.compile(sources), strict=True))
        workspaces = (engine.workspace_bytes for engine in self._engines.values())
        self._arena_bytes = plan.scratch_bytes + max(workspaces, default=0)
        self.peak_bytes = self._arena_bytes + sum(store.nbytes for store in plan.stores)

    def run(
        self,
        arguments: Sequence[Buffer | np.ndarray],
        replaced: Sequence[Buffer | None],
        checkpoint: Callable[[], None],
        timings: list[Timing] | None = None,
    ) -> tuple[list[Buffer], list[np.ndarray]]:
        backend, plan = self._backend, self._plan
        checkpoint()
        with backend.exclusive():
            # Whatever can fail comes before the launch, which commits.
            fetches = _host_arrays([fetch.spec for fetch in plan.fetches])
            stores = list(map(backend.buffer, plan.stores, replaced))
            arena = backend.arena(self._arena_bytes)
            loads = [a.memory.ptr if isinstance(a, Buffer) else 0 for a in arguments]
            targets = [store.memory.ptr for store in stores]
            locate = functools.partial(self._locate, arena, loads, targets)
            for index, feed in plan.feeds.items():
                backend.driver.write(locate(feed.pointer), np.asarray(arguments[index], order="C"))

            enqueue = functools.partial(self._enqueue, locate, arena + plan.scratch_bytes)
            self._launch((arena, *loads, *targets), enqueue)
            backend.driver.synchronize()
            if plan.status:
                self._raise_failed_guard(plan.status, locate)
            for fetch, array in zip(plan.fetches, fetches, strict=True):
                backend.driver.read(locate(fetch.pointer), array)
            return stores, fetches

    def _launch(self, addresses: tuple[int, ...], enqueue: Callable[[], None]) -> None:
        """Capture on the second visit: the first has let the libraries set themselves up."""
        if addresses not in self._graphs or not self._steps:
            enqueue()
            self._graphs[addresses] = None
            return
        graph = self._graphs[addresses] or self._backend.driver.capture(enqueue)
        self._graphs[addresses] = graph
        graph()

    def _locate(self, arena: int, loads: list[int], stores: list[int], pointer: Pointer) -> int:
        (space, number), offset = pointer
        if space == "scratch":
            return arena + self._plan.scratch_offsets[number] + offset
        if space == "constants":
            return self._constants.ptr + offset
        return (loads if space == "load" else stores)[number] + offset

    def _enqueue(self, locate: Locate, workspace: int) -> None:
        step: Step
        for step in self._steps:
            if isinstance(step, Launch):
                arguments = [locate(a) if isinstance(a, Pointer) else a for a in step.arguments]
                self._kernels[step.source](step.blocks, arguments)
            elif isinstance(step, Gemm):
                self._backend.driver.gemm(step, list(map(locate, step.pointers)))
            else:
                self._engines[step.problem].launch(list(map(locate, step.pointers)), workspace)

    def _raise_failed_guard(self, status: Transfer, locate: Locate) -> None:
        (report,) = _host_arrays([status.spec])
        self._backend.driver.read(locate(status.pointer), report)
        if number := int(report[0]):
            guard = self._plan.guards[number - 1]
            dtype = guard.spec.dtype
            as_reported = "f8" if dtype in dtypes.FLOATS else "i8" if dtype.kind == "i" else "u8"
            raise GuardFailed(guard, report.view(as_reported)[1].item())


def _host_arrays(specs: Sequence[Spec]) -> list[np.ndarray]:
    require_host_memory(sum(spec.nbytes for spec in specs))
    return [np.empty(spec.shape, spec.dtype) for spec in specs]
