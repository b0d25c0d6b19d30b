"""Starts worker processes, shares them among users, and kills one that goes past a limit."""

import contextlib
import multiprocessing
import os
import subprocess
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil

from outboard_kernels.backend import CompileLimitExceeded, DeviceFailed

CORES = min(8, os.cpu_count() or 1)  # the number that compilations may keep busy

_POLL_SECONDS = 0.02  # how soon a cancellation or a broken limit is noticed
_IDLE_SECONDS = 60  # A spare worker ends after this long.
_KEPT_BYTES = 512 << 20  # A worker that has grown past this is not used again.


class Limit(NamedTuple):
    """The time and memory that one task may take."""

    task: str  # for messages, such as "compiling a kernel"
    seconds: float
    nbytes: int


class Pool:
    """Worker processes, shared so that nobody waits for another user's tasks.

    A user who has no task running gets a worker at once, and gets more only while cores are free.
    """

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._idle: list[_Worker] = []
        self._running: Counter[str] = Counter()  # tasks, by user
        self._changed = threading.Condition()

    def run(self, task: bytes, limit: Limit, user: str, check: Callable[[], None]) -> bytes:
        """Return a worker's answer. `check` is called while waiting, and raises to give up."""
        with self._admitted(user, check):
            worker = self._take_worker()
            try:
                answer = worker.run(task, limit, check)
            except BaseException:
                worker.kill()
                raise
            self._keep(worker)
            return answer

    def trim(self) -> None:
        """End the workers that have long been idle, except for one, since starting one is slow."""
        with self._changed:
            while len(self._idle) > 1 and self._idle[0].idle_seconds > _IDLE_SECONDS:
                self._idle.pop(0).kill()

    @contextlib.contextmanager
    def _admitted(self, user: str, check: Callable[[], None]) -> Iterator[None]:
        with self._changed:
            check()
            while self._running[user] and self._running.total() >= CORES:
                self._changed.wait(_POLL_SECONDS)
                check()
            self._running[user] += 1
        try:
            yield
        finally:
            with self._changed:
                self._running[user] -= 1
                self._changed.notify_all()

    def _take_worker(self) -> "_Worker":
        with self._changed:
            while self._idle:
                if (worker := self._idle.pop()).is_alive():
                    return worker
        return _Worker(self._command)

    def _keep(self, worker: "_Worker") -> None:
        if worker.resident_bytes() > _KEPT_BYTES:
            worker.kill()
            return
        with self._changed:
            self._idle.append(worker)


class _Worker:
    def __init__(self, command: Sequence[str]) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            # In a process group of its own, the worker does not get the server's Ctrl-C.
            self._process = psutil.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, process_group=0
            )
        self._last_used = time.monotonic()
        self.kill = weakref.finalize(self, _kill, self._process, self._connection)

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._last_used

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def resident_bytes(self) -> int:
        return self._process.memory_info().rss

    def run(self, task: bytes, limit: Limit, check: Callable[[], None]) -> bytes:
        deadline = time.monotonic() + limit.seconds
        try:
            self._connection.send_bytes(task)
            while not self._connection.poll(_POLL_SECONDS):
                check()
                if time.monotonic() > deadline:
                    raise CompileLimitExceeded(f"{limit.task} took more than {limit.seconds:g} s")
                if self.resident_bytes() > limit.nbytes:
                    raise CompileLimitExceeded(
                        f"{limit.task} took more than {limit.nbytes >> 20:,} MiB of memory"
                    )
            answer = self._connection.recv_bytes()
        except (EOFError, ConnectionError):
            raise DeviceFailed(
                f"{limit.task} failed: its process ended with status {self._process.wait()}"
            ) from None
        self._last_used = time.monotonic()
        return answer


def _kill(process: psutil.Popen, connection: Connection) -> None:
    connection.close()
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
    process.wait()
