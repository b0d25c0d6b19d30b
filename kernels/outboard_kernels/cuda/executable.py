"""Runs a plan: arguments go in, and stores and fetches come out.

The first run at a set of addresses enqueues the plan's commands one by one. The second captures
them as a CUDA graph, and from then on a run is one launch.
"""

import functools
import itertools
import logging
import operator
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from outboard_kernels import dtypes
from outboard_kernels.backend import Buffer, DeviceFailed, GuardFailed, Timing
from outboard_kernels.cpu.memory import require_host_memory
from outboard_kernels.cuda.context import READBACK_BYTES, Context
from outboard_kernels.cuda.driver import Engine
from outboard_kernels.cuda.fixed import read_source
from outboard_kernels.cuda.plan import Command, Launch, Plan, Pointer, Problem, aligned

logger = logging.getLogger("outboard")

_CLOCK = read_source("clock.cu")
# A plan runs at several sets of addresses if workspaces share it, or a loop's buffers alternate.
_CAPTURES_PER_PLAN = 16


class _Addresses(NamedTuple):
    """Where a run finds the plan's regions and kernels. A CUDA graph is valid only for one set."""

    arena: int
    loads: tuple[int, ...]  # by argument; the last holds the constants, if the plan has any
    stores: tuple[int, ...]
    module_generation: int


def kernel_sources(plan: Plan) -> list[str]:
    """Return the source of each kernel that the plan needs, and of the one that profiles it."""
    commands = [*plan.commands, *(undo.launch for undo in plan.undo_log)]
    return [_CLOCK, *(command.source for command in commands if isinstance(command, Launch))]


class CudaExecutable:
    def __init__(
        self,
        context: Context,
        plan: Plan,
        binaries: Mapping[str, bytes],
        engines: Mapping[Problem, Engine],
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
        self._readback = self._readback_arrays()
        self._enqueued = 0  # how many of the plan's commands the run in progress has enqueued
        workspaces = (engine.workspace_bytes for engine in self._engines.values())
        self._arena_bytes = plan.layout.nbytes + max(workspaces, default=0)
        whole = (store for number, store in enumerate(plan.stores) if number not in plan.in_place)
        self.peak_bytes = self._arena_bytes + sum(store.nbytes for store in whole)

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
            # Memory is found before the launch, which overwrites the blobs.
            results = self._host_arrays()
            stores = list(map(context.buffer, plan.stores, replaced))
            loads = [a.memory.ptr if isinstance(a, Buffer) else 0 for a in arguments]
            for number, index in plan.in_place.items():
                if (store := stores[number]) is not arguments[index]:
                    self._driver.copy(store.memory.ptr, loads[index], store.spec.nbytes)
                    loads[index] = store.memory.ptr
            at = _Addresses(
                context.arena(self._arena_bytes),
                tuple(loads),
                tuple([store.memory.ptr for store in stores]),
                context.modules.generation,
            )
            self._enqueued = 0
            try:
                if timings is None:
                    self._copy_in(at, arguments)
                    self._launch(at)
                    self._copy_out(at, results)
                else:
                    fed = [feed.spec.nbytes for feed in plan.feeds.values()]
                    with self._timed("copy in", fed, timings):
                        self._copy_in(at, arguments)
                    timings += self._launch_with_clocks(at)
                    with self._timed("copy out", [result.nbytes for result in results], timings):
                        self._copy_out(at, results)
                if plan.status:
                    self._raise_failed_guard(results.pop())
            except (GuardFailed, DeviceFailed, MemoryError) as error:
                if any(map(operator.is_, stores, replaced)):
                    self._roll_back(at, error)
                raise
        return stores, results

    def _roll_back(self, at: _Addresses, error: Exception) -> None:
        """Put back what a failed run has overwritten. If that is impossible, give up the GPU."""
        done = self._plan.commands[: self._enqueued]
        has_stored = any(p.region.space == "store" for command in done for p in command.pointers)
        if not has_stored or isinstance(error, GuardFailed):  # A failed guard stops the stores.
            undone = [launch for command, launch in self._plan.undo_log if command < len(done)]
            with suppress(DeviceFailed, MemoryError), self._driver.current():
                for launch in reversed(undone):
                    self._enqueue(at, launch)
                if undone:
                    self._driver.synchronize()
                return
        # The step can be neither undone nor repeated. Only the snapshot is whole.
        raise self._context.give_up(f"a step was left half done: {error}") from error

    def _copy_in(self, at: _Addresses, arguments: Sequence[Buffer | np.ndarray]) -> None:
        for index, feed in self._plan.feeds.items():
            array = np.asarray(arguments[index], order="C")
            self._driver.write(self._locate(at, feed.pointer), array)

    def _launch(self, at: _Addresses) -> None:
        """Launch the plan. Capture waits for the second run, when the libraries are set up."""
        if at not in self._graphs or not self._plan.commands:
            self._context.modules.load(self._binaries.values())
            self._enqueue_all(at)
            self._graphs[at] = None
            return
        if (graph := self._graphs[at]) is None:
            try:
                graph = self._graphs[at] = self._capture(at)
            except MemoryError:  # Nothing has run yet, and the next run tries again.
                graph = functools.partial(self._enqueue_all, at)
        graph()
        self._enqueued = len(self._plan.commands)

    def _capture(self, at: _Addresses) -> Callable[[], None]:
        enqueue = functools.partial(self._enqueue_all, at)
        try:
            graph = self._recorded(enqueue)
        except DeviceFailed as error:  # Nothing has run yet.
            logger.warning("a plan will run without a CUDA graph, as capture failed: %s", error)
            return enqueue

        def launch() -> None:
            self.graph_launches += 1
            graph()

        return launch

    def _recorded(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        try:
            with self._driver.current():
                return self._driver.capture(enqueue)
        finally:
            self._enqueued = 0  # Capturing enqueues the commands, but runs none.

    def _copy_out(self, at: _Addresses, results: list[np.ndarray]) -> None:
        for transfer, target in zip(self._results, self._readback or results, strict=True):
            self._driver.read(self._locate(at, transfer.pointer), target)
        self._driver.synchronize()
        for result, staged in zip(results, self._readback, strict=False):
            result[...] = staged

    def _enqueue_all(self, at: _Addresses) -> None:
        for command in self._plan.commands:
            self._enqueue(at, command)
            self._enqueued += 1

    def _enqueue(self, at: _Addresses, command: Command) -> None:
        locate = functools.partial(self._locate, at)
        if isinstance(command, Launch):
            arguments = [locate(a) if isinstance(a, Pointer) else a for a in command.arguments]
            self._context.modules[self._binaries[command.source]](command.blocks, arguments)
        else:
            workspace = at.arena + self._plan.layout.nbytes
            self._engines[command.problem].launch(list(map(locate, command.pointers)), workspace)

    def _locate(self, at: _Addresses, pointer: Pointer) -> int:
        (space, number), offset = pointer
        if space == "scratch":
            return at.arena + self._plan.layout.offsets[number] + offset
        if space == "constants":
            return at.loads[-1] + offset
        return (at.loads if space == "load" else at.stores)[number] + offset

    def _readback_arrays(self) -> list[np.ndarray]:
        """Return an array in the readback buffer for each result, or none unless all fit."""
        specs = [result.spec for result in self._results]
        *starts, end = itertools.accumulate((aligned(spec.nbytes) for spec in specs), initial=0)
        if end > READBACK_BYTES:
            return []
        return [
            np.ndarray(spec.shape, spec.dtype, self._context.readback, start)
            for spec, start in zip(specs, starts, strict=True)
        ]

    def _host_arrays(self) -> list[np.ndarray]:
        if not self._readback:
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
        """Time each command on the GPU, in a CUDA graph if it can: Python launches too slowly."""
        driver, plan = self._driver, self._plan
        self._context.modules.load(self._binaries.values())
        times = np.empty(len(plan.commands) + 3, np.int64)
        stamps = driver.allocate(times.nbytes)
        clock = self._binaries[_CLOCK]

        def enqueue() -> None:
            # The first stamp warms up, and the next two measure the cost of a stamp itself.
            for number, command in enumerate([None, None, None, *plan.commands]):
                if command:
                    self._enqueue(at, command)
                    self._enqueued += 1
                self._context.modules[clock](1, [stamps.ptr + number * times.itemsize])

        (self._recorded(enqueue) if self._graphs else enqueue)()
        self._enqueued = len(plan.commands)
        driver.read(stamps.ptr, times)
        driver.synchronize()
        _, overhead, *spans = (np.diff(times) / 1e9).tolist()
        return [
            Timing(label.positions, label.kind, max(span - overhead, 0), label.nbytes, live)
            for label, span, live in zip(plan.labels, spans, plan.layout.live_bytes, strict=True)
        ]
