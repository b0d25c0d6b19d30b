"""Runs commands side by side, and keeps each one's outcome so that a later call can go on."""

import contextlib
import json
import math
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

_POLL_SECONDS = 0.1


class Job(NamedTuple):
    name: str
    command: Sequence[str | Path]
    must_print: str = ""  # a regular expression


class Outcome(NamedTuple):
    passed: bool
    seconds: float
    last_line: str


class _Running(NamedTuple):
    job: Job
    process: subprocess.Popen[bytes]
    output: IO[bytes]
    start: float


class Runner:
    def __init__(self, folder: Path, revision: str, seconds: float, job_seconds: float) -> None:
        """Only outcomes of this `revision` count.

        No job starts later than `seconds` after the first, and one fails after `job_seconds`.
        """
        self.log = folder / "log.txt"
        self._journal = folder / "outcomes.jsonl"
        self._revision = revision
        self._seconds, self._job_seconds = seconds, job_seconds
        self._deadline = math.inf
        folder.mkdir(parents=True, exist_ok=True)
        self._journal.touch()
        records = map(json.loads, self._journal.read_text().splitlines())
        self.outcomes = {name: Outcome(*rest) for of, name, *rest in records if of == revision}

    def has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def run(self, jobs: Sequence[Job], at_once: int) -> None:
        """Run those that have no outcome yet. If this is interrupted, the running ones end."""
        waiting = [job for job in jobs if job.name not in self.outcomes]
        running: list[_Running] = []
        try:
            while running or (waiting and self.has_time()):
                if waiting and len(running) < at_once and self.has_time():
                    running.append(self._start(waiting.pop(0)))
                    continue
                time.sleep(_POLL_SECONDS)
                for one in list(running):
                    is_late = time.monotonic() - one.start > self._job_seconds
                    if one.process.poll() is not None or is_late:
                        running.remove(one)
                        self._record(one)
        finally:
            for one in running:
                _end(one.process)

    def _start(self, job: Job) -> _Running:
        print(f"{'':<7}{job.name} ...", flush=True)
        self._deadline = min(self._deadline, time.monotonic() + self._seconds)
        output = tempfile.TemporaryFile()  # noqa: SIM115  (`_record` closes it)
        process = subprocess.Popen(
            job.command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
        )
        return _Running(job, process, output, time.monotonic())

    def _record(self, running: _Running) -> None:
        job, seconds = running.job, round(time.monotonic() - running.start, 1)
        has_ended, status = running.process.poll() is not None, _end(running.process)
        with running.output as file:
            file.seek(0)
            output = file.read().decode(errors="replace").strip()
        passed = status == 0 and bool(re.search(job.must_print, output))
        last_line = output.rpartition("\n")[2][:200] if has_ended else "it took too long"
        self.outcomes[job.name] = Outcome(passed, seconds, last_line)
        heading = f"{'ok' if passed else 'FAILED':<7}{job.name} ({seconds:.0f} s)"
        with self.log.open("a") as log:
            print(f"\n===== {heading}\n{output}", file=log)
        with self._journal.open("a") as journal:
            print(json.dumps([self._revision, job.name, *self.outcomes[job.name]]), file=journal)
        print(f"{heading}: {last_line}", flush=True)


def _end(process: subprocess.Popen[bytes]) -> int:
    """End it and the servers that it has started, and give its status."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.wait()
