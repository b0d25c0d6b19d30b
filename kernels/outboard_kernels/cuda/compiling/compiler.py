"""The server's side of compiling: from a program to its plan, and from source to binaries."""

import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, Self

from cachetools import LRUCache

from outboard_kernels.backend import DeviceFailed, Requester
from outboard_kernels.cuda.compiling import codec
from outboard_kernels.cuda.compiling.pool import CORES, Limit, Pool
from outboard_kernels.cuda.plan import Problem
from outboard_kernels.cuda.plan_templates import PlanTemplate
from outboard_kernels.program import Instruction, Program
from outboard_kernels.templates import Blank

PLAN_LIMIT = Limit("planning the graph for the GPU", seconds=600, nbytes=4 << 30)
KERNEL_LIMIT = Limit("compiling one of the graph's kernels", seconds=120, nbytes=2 << 30)

_CACHE_BYTES = 128 << 20


class Compiler:
    """Sends work to a pool of worker processes, and caches the binaries. It is thread-safe."""

    def __init__(
        self,
        worker_command: Sequence[str],
        plan_limit: Limit = PLAN_LIMIT,
        kernel_limit: Limit = KERNEL_LIMIT,
    ) -> None:
        self._pool = Pool(worker_command)
        self._plan_limit = plan_limit
        self._kernel_limit = kernel_limit
        self._lock = threading.Lock()
        self._binaries: LRUCache[str, bytes] = LRUCache(_CACHE_BYTES, len)

    @classmethod
    def for_gpu(cls, architecture: str, kernel_cache: Path) -> Self:
        """Return a compiler that uses NVRTC, for an architecture such as "sm_90"."""
        # With -P, a user's own signal.py or queue.py does not shadow the worker's imports.
        worker = [sys.executable, "-P", "-m", f"{__package__}.worker"]
        return cls([*worker, architecture, str(kernel_cache)])

    def plan(
        self,
        program: Program,
        sizes: Mapping[int, Any],
        unsupported: Sequence[Problem],
        optimize: bool,
        requester: Requester,
    ) -> PlanTemplate:
        """Call `plan_template` in a worker process."""
        program = program._replace(instructions=tuple(map(_without_data, program.instructions)))
        task = codec.encode(["plan", program, sizes, unsupported, optimize], requester.yield_point)
        with requester.waiting():
            answer = self._pool.run(task, self._plan_limit, requester.user, requester.yield_point)
        return _result(codec.decode(answer, requester.yield_point))

    def compile(self, sources: Iterable[str], requester: Requester) -> dict[str, bytes]:
        """Compile kernels in parallel, and return the binary of each by its source."""
        distinct = set(sources)
        with self._lock:
            known = {s: self._binaries[s] for s in distinct if s in self._binaries}
        if len(known) == len(distinct):
            return known
        with requester.waiting():
            return known | self._compile_together(distinct - known.keys(), requester)

    def trim(self) -> None:
        self._pool.trim()

    def _compile_together(self, sources: set[str], requester: Requester) -> dict[str, bytes]:
        is_over = threading.Event()

        def check() -> None:
            requester.yield_point()
            if is_over.is_set():
                raise CancelledError

        def compile_one(source: str) -> tuple[str, bytes]:
            task = codec.encode(["compile", source])
            answer = self._pool.run(task, self._kernel_limit, requester.user, check)
            binary = _result(codec.decode(answer))
            with self._lock:
                return source, self._binaries.setdefault(source, binary)

        with ThreadPoolExecutor(CORES, "outboard-compiler") as threads:
            try:
                tasks = [threads.submit(compile_one, source) for source in sources]
                return dict(task.result() for task in as_completed(tasks))
            finally:
                is_over.set()  # After a failure, this stops the other compilations.


def _without_data(instruction: Instruction) -> Instruction:
    """Strip a constant's data, which may be huge, unless the planner reads it."""
    if instruction.primitive != "constant" or instruction.spec.size == 1:
        return instruction
    if isinstance(instruction.param("data"), Blank):
        return instruction
    return instruction._replace(params=(("data", b""), ("spec", instruction.spec)))


def _result(answer: tuple[Any, str | None]) -> Any:
    result, failure = answer
    if failure is not None:
        raise DeviceFailed(failure)
    return result
