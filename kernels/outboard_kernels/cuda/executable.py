"""Runs a plan: arguments go in, and stores and fetches come out.

The first run at a set of addresses enqueues the plan's commands one by one. The second captures
them as a CUDA graph, and from then on a run is one launch. A plan that pauses does the same for
each of its submissions. At a new length, the sections that do not vary are captured already.
"""

import functools
import itertools
import logging
import operator
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from cachetools import LRUCache

from outboard_kernels import dtypes
from outboard_kernels.backend import Buffer, DeviceFailed, GuardFailed, Timing, Timings
from outboard_kernels.cpu.memory import require_host_memory
from outboard_kernels.cuda.context import READBACK_BYTES, Context
from outboard_kernels.cuda.driver import Engine
from outboard_kernels.cuda.fixed import read_source
from outboard_kernels.cuda.plan import Launch, LibraryCall, Plan, Pointer, Problem, Repeat, aligned
from outboard_kernels.cuda.sections import Graph, Graphs, Section
from outboard_kernels.cuda.submissions import Addresses, Dispatch, Submission, whole, with_pauses
from outboard_kernels.program import Spec

logger = logging.getLogger("outboard")

_CLOCK = read_source("clock.cu")
# A plan runs at several sets of addresses if workspaces share it, or a loop's buffers alternate.
_CAPTURES_PER_PLAN = 16


def kernel_sources(plan: Plan) -> list[str]:
    """Return the source of each kernel that the plan needs, and of the one that profiles it."""
    commands = [*plan.all_commands(), *(undo.launch for undo in plan.undo_log)]
    return [_CLOCK, *(command.source for command in commands if isinstance(command, Launch))]


class CudaExecutable:
    def __init__(
        self,
        context: Context,
        plan: Plan,
        binaries: Mapping[str, bytes],
        engines: Mapping[Problem, Engine],
        sections: Sequence[Section],
        constants: Callable[[], np.ndarray | None],
    ) -> None:
        self.graph_launches = 0
        self._context = context
        self._driver = context.driver
        self._plan = plan
        self._binaries = binaries
        self._engines = engines
        self._sections = sections
        self.take_constants = constants
        self.pauses = plan.pauses
        loops = self.pauses and sum(isinstance(c, Repeat) and c.pauses for c in plan.all_commands())
        captures = _CAPTURES_PER_PLAN * (1 + 2 * loops)  # Each adds its body, and what follows.
        self._graphs: Graphs = LRUCache(captures)
        self._results = [*plan.fetches, *filter(None, [plan.status])]
        self._readback = self._readback_arrays()
        self._enqueued = 0  # how many of the plan's commands the run in progress has enqueued
        workspaces = (engine.workspace_bytes for engine in self._engines.values())
        self._arena_bytes = plan.layout.nbytes + max(workspaces, default=0)
        written = (store for number, store in enumerate(plan.stores) if number not in plan.in_place)
        self.peak_bytes = self._arena_bytes + sum(store.nbytes for store in written)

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
            if self.pauses:  # Such a run may be stopped, and others use the arena meanwhile.
                replaced = [None] * len(plan.stores)
                arena = context.buffer(Spec(dtypes.UINT8, (self._arena_bytes,)), None)
            stores = list(map(context.buffer, plan.stores, replaced))
            loads = [a.memory.ptr if isinstance(a, Buffer) else 0 for a in arguments]
            for number, index in plan.in_place.items():
                if (store := stores[number]) is not arguments[index]:
                    self._driver.copy(store.memory.ptr, loads[index], store.spec.nbytes)
                    loads[index] = store.memory.ptr
            start = arena.memory.ptr if self.pauses else context.arena(self._arena_bytes)
            at = self._addresses(start, loads, stores)
            submissions: Iterable[Submission] = [everything := whole(plan, at)]
            if self.pauses:
                pause = functools.partial(self._pause, at, yield_point)
                submissions = with_pauses(everything, pause)
            self._enqueued = 0
            try:
                if timings is None:
                    self._copy_in(at, arguments)
                    for submission in submissions:
                        self._launch(submission)
                    self._copy_out(at, results)
                else:
                    fed = [feed.spec.nbytes for feed in plan.feeds.values()]
                    with self._timed("copy in", fed, timings):
                        self._copy_in(at, arguments)
                    sums = Timings(timings)
                    for submission in submissions:
                        self._launch_with_clocks(submission, sums)
                    with self._timed("copy out", [result.nbytes for result in results], timings):
                        self._copy_out(at, results)
                if plan.status:
                    self._raise_failed_guard(results.pop())
            except (GuardFailed, DeviceFailed, MemoryError) as error:
                if any(map(operator.is_, stores, replaced)):
                    self._roll_back(at, error)
                raise
        return stores, results

    def _addresses(self, arena: int, loads: Sequence[int], stores: Sequence[Buffer]) -> Addresses:
        plan, pointers = self._plan, tuple([store.memory.ptr for store in stores])
        constants = loads[-1] if plan.constants_bytes else 0
        at = Addresses(arena, tuple(loads), pointers, constants, arena + plan.layout.nbytes)
        return at._replace(status=at.of(plan, plan.status.pointer)) if plan.status else at

    def _pause(self, at: Addresses, yield_point: Callable[[], None], condition: int | None) -> bool:
        """Wait for the GPU, and let others have it. Return the truth at an address, if any."""
        status = np.ndarray(2, dtypes.UINT64, self._context.readback)
        truth = np.ndarray(1, dtypes.BOOL, self._context.readback, status.nbytes)
        if self._plan.status:
            self._driver.read(at.status, status)
        if condition is not None:
            self._driver.read(condition, truth)
        self._driver.synchronize()
        if self._plan.status:  # After a failed guard, a condition might hold for ever.
            self._raise_failed_guard(status)
        holds = condition is None or bool(truth[0])
        with self._context.released():
            yield_point()
        return holds

    def _roll_back(self, at: Addresses, error: Exception) -> None:
        """Put back what a failed run has overwritten. If that is impossible, give up the GPU."""
        done = self._plan.commands[: self._enqueued]
        has_stored = any(p.region.space == "store" for command in done for p in command.pointers)
        if not has_stored or isinstance(error, GuardFailed):  # A failed guard stops the stores.
            undone = [launch for command, launch in self._plan.undo_log if command < len(done)]
            with suppress(DeviceFailed, MemoryError), self._driver.current():
                for launch in reversed(undone):
                    self._enqueue(self._plan, launch, at)
                if undone:
                    self._driver.synchronize()
                return
        # The step can be neither undone nor repeated. Only the snapshot is whole.
        raise self._context.give_up(f"a step was left half done: {error}") from error

    def _copy_in(self, at: Addresses, arguments: Sequence[Buffer | np.ndarray]) -> None:
        for index, feed in self._plan.feeds.items():
            array = np.asarray(arguments[index], order="C")
            self._driver.write(at.of(self._plan, feed.pointer), array)

    def _launch(self, submission: Submission) -> None:
        if self._launch_graph(self._graphs, submission[1:], submission):
            self.graph_launches += 1
            return
        self._context.modules.load(self._binaries.values())
        for section in [Section(submission.numbers)] if self.pauses else self._sections:
            part, graphs = submission._replace(numbers=section.numbers), section.graphs
            if graphs is None or not self._launch_graph(graphs, section.addresses(part), part):
                self._enqueue_all(part)

    def _launch_graph(self, graphs: Graphs, addresses: Hashable, submission: Submission) -> bool:
        """Launch a submission as a CUDA graph, and return whether that was possible.

        Capture waits for the second time at these addresses, when the libraries are set up.
        """
        key = addresses, self._context.modules.generation  # Its kernels must still be loaded.
        if (graph := graphs.get(key)) is None:
            graph = graphs[key] = bool(submission.numbers)
        elif graph is True:
            graph = graphs[key] = self._capture(submission)
        if isinstance(graph, bool):
            return False
        graph.launch()
        self._enqueued = submission.numbers.stop
        return True

    def _capture(self, submission: Submission) -> Graph | bool:
        """Return a CUDA graph, or else whether to try again. Either way, nothing runs."""
        enqueue = functools.partial(self._enqueue_all, submission)
        try:
            return Graph(self._recorded(enqueue), self._engines)
        except MemoryError:
            return True
        except DeviceFailed as error:
            logger.warning("a plan will run without a CUDA graph, as capture failed: %s", error)
            return False

    def _recorded(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        enqueued = self._enqueued
        try:
            with self._driver.current():
                return self._driver.capture(enqueue)
        finally:
            self._enqueued = enqueued  # Capturing enqueues the commands, but runs none.

    def _copy_out(self, at: Addresses, results: list[np.ndarray]) -> None:
        for transfer, target in zip(self._results, self._readback or results, strict=True):
            self._driver.read(at.of(self._plan, transfer.pointer), target)
        self._driver.synchronize()
        for result, received in zip(results, self._readback, strict=False):
            result[...] = received

    def _enqueue_all(self, submission: Submission) -> None:
        for dispatch in submission.dispatches():
            self._enqueue_dispatch(dispatch)

    def _enqueue_dispatch(self, dispatch: Dispatch) -> None:
        command = dispatch.plan.commands[dispatch.number]
        assert not isinstance(command, Repeat)
        self._enqueue(dispatch.plan, command, dispatch.at)
        if not dispatch.within:
            self._enqueued = dispatch.number + 1

    def _enqueue(self, plan: Plan, command: Launch | LibraryCall, at: Addresses) -> None:
        locate = functools.partial(at.of, plan)
        if isinstance(command, Launch):
            arguments = [locate(a) if isinstance(a, Pointer) else a for a in command.arguments]
            self._context.modules[self._binaries[command.source]](command.blocks, arguments)
        else:
            self._engines[command.problem].launch(list(map(locate, command.pointers)), at.workspace)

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

    def _launch_with_clocks(self, submission: Submission, timings: Timings) -> None:
        """Time each command on the GPU, in a CUDA graph if it can: Python launches too slowly."""
        driver, dispatches = self._driver, list(submission.dispatches())
        self._context.modules.load(self._binaries.values())
        times = np.empty(len(dispatches) + 3, np.int64)
        stamps = driver.allocate(times.nbytes)
        clock = self._binaries[_CLOCK]

        def enqueue() -> None:
            # The first stamp warms up, and the next two measure the cost of a stamp itself.
            for number, dispatch in enumerate([None, None, None, *dispatches]):
                if dispatch:
                    self._enqueue_dispatch(dispatch)
                self._context.modules[clock](1, [stamps.ptr + number * times.itemsize])

        (self._recorded(enqueue) if self._graphs else enqueue)()
        self._enqueued = len(self._plan.commands)
        driver.read(stamps.ptr, times)
        driver.synchronize()
        _, overhead, *spans = (np.diff(times) / 1e9).tolist()
        for (plan, within, number, _), span in zip(dispatches, spans, strict=True):
            (positions, kind, nbytes), live = plan.labels[number], plan.layout.live_bytes[number]
            timings.add(
                Timing(positions, kind, max(span - overhead, 0), nbytes, live, within), number
            )
