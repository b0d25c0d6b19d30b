"""Runs a plan: step by step at first, and as one CUDA graph once it repeats."""

import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from outboard_kernels import dtypes
from outboard_kernels.backend import Buffer, DeviceFailed, GuardFailed, Timing
from outboard_kernels.cpu.memory import require_host_memory
from outboard_kernels.cuda.context import MAILBOX_BYTES, Context
from outboard_kernels.cuda.driver import Engine
from outboard_kernels.cuda.fixed import read_source
from outboard_kernels.cuda.plan import (
    ConvolutionProblem,
    Gemm,
    Launch,
    Plan,
    Pointer,
    Step,
    aligned,
)

logger = logging.getLogger("outboard")

_CLOCK = read_source("clock.cu")
# A plan meets several sets of addresses if workspaces share it, or a loop's buffers alternate.
_CAPTURES_PER_PLAN = 16


class _Addresses(NamedTuple):
    """Where a run finds the plan's regions and its kernels. A CUDA graph holds all of these."""

    arena: int
    loads: tuple[int, ...]  # the last is that of the constants, if the plan has any
    stores: tuple[int, ...]
    module_generation: int


def kernel_sources(plan: Plan) -> list[str]:
    """Of the kernels that the plan's executable needs, in a profiled run too."""
    return [_CLOCK, *(step.source for step in plan.steps if isinstance(step, Launch))]


class CudaExecutable:
    def __init__(
        self,
        context: Context,
        plan: Plan,
        binaries: Mapping[str, bytes],
        engines: Mapping[ConvolutionProblem, Engine],
        constants: np.ndarray | None,
    ) -> None:
        self.graph_launches = 0
        self._context = context
        self._driver = context.driver
        self._plan = plan
        self._binaries = binaries
        self._engines = engines
        self._constants = constants
        self._graphs: LRUCache[_Addresses, Callable[[], None] | None] = LRUCache(_CAPTURES_PER_PLAN)
        self._results = [*plan.fetches, *filter(None, [plan.status])]
        self._mail = self._places_in_mailbox()
        workspaces = (engine.workspace_bytes for engine in self._engines.values())
        self._arena_bytes = plan.layout.nbytes + max(workspaces, default=0)
        self.peak_bytes = self._arena_bytes + sum(store.nbytes for store in plan.stores)

    def take_constants(self) -> np.ndarray | None:
        constants, self._constants = self._constants, None
        return constants

    def run(
        self,
        arguments: Sequence[Buffer | np.ndarray],
        replaced: Sequence[Buffer | None],
        yield_point: Callable[[], None],
        timings: list[Timing] | None = None,
    ) -> tuple[list[Buffer], list[np.ndarray]]:
        context, plan = self._context, self._plan
        yield_point()
        with context.exclusive():
            # Whatever can fail comes before the launch, which commits.
            results = self._host_arrays()
            stores = list(map(context.buffer, plan.stores, replaced))
            at = _Addresses(
                context.arena(self._arena_bytes),
                tuple([a.memory.ptr if isinstance(a, Buffer) else 0 for a in arguments]),
                tuple([store.memory.ptr for store in stores]),
                context.modules.generation,
            )
            if timings is None:
                self._copy_in(at, arguments)
                self._launch(at)
                self._copy_out(at, results)
            else:
                with self._timed("copy in", [f.spec.nbytes for f in plan.feeds.values()], timings):
                    self._copy_in(at, arguments)
                timings += self._launch_with_clocks(at)
                with self._timed("copy out", [result.nbytes for result in results], timings):
                    self._copy_out(at, results)
        if plan.status:
            self._raise_failed_guard(results.pop())
        return stores, results

    def _copy_in(self, at: _Addresses, arguments: Sequence[Buffer | np.ndarray]) -> None:
        for index, feed in self._plan.feeds.items():
            array = np.asarray(arguments[index], order="C")
            self._driver.write(self._locate(at, feed.pointer), array)

    def _launch(self, at: _Addresses) -> None:
        """Capture on the second visit: the first has let the libraries set themselves up."""
        if at not in self._graphs or not self._plan.steps:
            self._context.modules.load(self._binaries.values())
            self._enqueue_all(at)
            self._graphs[at] = None
            return
        if (graph := self._graphs[at]) is None:
            try:
                graph = self._graphs[at] = self._capture(at)
            except MemoryError:  # nothing has run, and the next visit tries again
                graph = functools.partial(self._enqueue_all, at)
        graph()

    def _capture(self, at: _Addresses) -> Callable[[], None]:
        enqueue = functools.partial(self._enqueue_all, at)
        try:
            with self._driver.current():
                graph = self._driver.capture(enqueue)
        except DeviceFailed as error:  # nothing has run
            logger.warning("a plan will run step by step, since capturing it failed: %s", error)
            return enqueue

        def launch() -> None:
            self.graph_launches += 1
            graph()

        return launch

    def _copy_out(self, at: _Addresses, results: list[np.ndarray]) -> None:
        for transfer, target in zip(self._results, self._mail or results, strict=True):
            self._driver.read(self._locate(at, transfer.pointer), target)
        self._driver.synchronize()
        for result, letter in zip(results, self._mail, strict=False):
            result[...] = letter

    def _enqueue_all(self, at: _Addresses) -> None:
        for step in self._plan.steps:
            self._enqueue(at, step)

    def _enqueue(self, at: _Addresses, step: Step) -> None:
        locate = functools.partial(self._locate, at)
        if isinstance(step, Launch):
            arguments = [locate(a) if isinstance(a, Pointer) else a for a in step.arguments]
            self._context.modules[self._binaries[step.source]](step.blocks, arguments)
        elif isinstance(step, Gemm):
            self._driver.gemm(step, list(map(locate, step.pointers)))
        else:
            workspace = at.arena + self._plan.layout.nbytes
            self._engines[step.problem].launch(list(map(locate, step.pointers)), workspace)

    def _locate(self, at: _Addresses, pointer: Pointer) -> int:
        (space, number), offset = pointer
        if space == "scratch":
            return at.arena + self._plan.layout.offsets[number] + offset
        if space == "constants":
            return at.loads[-1] + offset
        return (at.loads if space == "load" else at.stores)[number] + offset

    def _places_in_mailbox(self) -> list[np.ndarray]:
        """One for each result, or none if they do not all fit."""
        specs = [result.spec for result in self._results]
        *starts, end = itertools.accumulate((aligned(spec.nbytes) for spec in specs), initial=0)
        if end > MAILBOX_BYTES:
            return []
        return [
            np.ndarray(spec.shape, spec.dtype, self._context.mailbox, start)
            for spec, start in zip(specs, starts, strict=True)
        ]

    def _host_arrays(self) -> list[np.ndarray]:
        if not self._mail:
            require_host_memory(sum(result.spec.nbytes for result in self._results))
        return [np.empty(shape, dtype) for _, (dtype, shape) in self._results]

    def _raise_failed_guard(self, status: np.ndarray) -> None:
        if number := int(status[0]):
            guard = self._plan.guards[number - 1]
            dtype = guard.spec.dtype
            as_reported = "f8" if dtype in dtypes.FLOATS else "i8" if dtype.kind == "i" else "u8"
            raise GuardFailed(guard, status.view(as_reported)[1].item())

    @contextmanager
    def _timed(self, kind: str, sizes: list[int], timings: list[Timing]) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._driver.synchronize()
        if sizes:
            timings.append(Timing((), kind, time.perf_counter() - start, sum(sizes), 0))

    def _launch_with_clocks(self, at: _Addresses) -> list[Timing]:
        """In a graph, since launching a small kernel from Python takes longer than running it."""
        driver, plan = self._driver, self._plan
        self._context.modules.load(self._binaries.values())
        times = np.empty(len(plan.steps) + 3, np.int64)
        notes = driver.allocate(times.nbytes)
        clock = self._binaries[_CLOCK]

        def enqueue() -> None:
            for number, step in enumerate([None, None, None, *plan.steps]):
                if step:
                    self._enqueue(at, step)
                self._context.modules[clock](1, [notes.ptr + number * times.itemsize])

        (driver.capture(enqueue) if self._graphs else enqueue)()
        driver.read(notes.ptr, times)
        driver.synchronize()
        _, overhead, *spans = (np.diff(times) / 1e9).tolist()
        return [
            Timing(note.positions, note.kind, max(span - overhead, 0), note.nbytes, live)
            for note, span, live in zip(plan.notes, spans, plan.layout.live_bytes, strict=True)
        ]
