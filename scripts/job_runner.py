"""Runs commands side by side, and keeps each one's outcome so that a later call can go on."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_POLL_SECONDS = 0.1
_LIMIT_SECONDS = 900  # after which a job has failed


class Job(NamedTuple):
    name: str
    command: Sequence[str | Path]
    must_print: str = ""  # a regular expression


class Outcome(NamedTuple):
    passed: bool
    seconds: float
    last_line: str


class Runner:
    def __init__(self, folder: Path, revision: str, deadline: float) -> None:
        """Only outcomes of this `revision` count. No job is started after the `deadline`."""
        self._folder = folder
        self._journal = folder / "outcomes.jsonl"
        self._revision = revision
        self._deadline = deadline
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        self._journal.touch()
        records = map(json.loads, self._journal.read_text().splitlines())
        self.outcomes = {name: Outcome(*rest) for of, name, *rest in records if of == revision}

    def log_of(self, name: str) -> Path:
        return self._folder / "logs" / f"{re.sub(r'[^a-zA-Z0-9_.]+', '-', name)}.log"

    def run(self, jobs: Sequence[Job], at_once: int) -> None:
        """Run those that have no outcome yet. If this is interrupted, the running ones end."""
        waiting = [job for job in jobs if job.name not in self.outcomes]
        running: dict[subprocess.Popen[bytes], tuple[Job, float]] = {}
        try:
            while running or (waiting and time.monotonic() < self._deadline):
                if waiting and len(running) < at_once and time.monotonic() < self._deadline:
                    job = waiting.pop(0)
                    running[self._start(job)] = job, time.monotonic()
                    continue
                time.sleep(_POLL_SECONDS)
                for process, (job, start) in list(running.items()):
                    seconds = time.monotonic() - start
                    if process.poll() is not None or seconds > _LIMIT_SECONDS:
                        del running[process]
                        self._record(job, _end(process), seconds)
        finally:
            for process in running:
                _end(process)

    def _start(self, job: Job) -> subprocess.Popen[bytes]:
        with self.log_of(job.name).open("wb") as log:
            return subprocess.Popen(
                job.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )

    def _record(self, job: Job, status: int, seconds: float) -> None:
        output = self.log_of(job.name).read_text(errors="replace").strip()
        passed = status == 0 and bool(re.search(job.must_print, output))
        last_line = output.rpartition("\n")[2] if status >= 0 else f"ended by signal {-status}"
        outcome = self.outcomes[job.name] = Outcome(passed, round(seconds, 1), last_line[:100])
        with self._journal.open("a") as journal:
            print(json.dumps([self._revision, job.name, *outcome]), file=journal)
        verdict = "ok" if passed else "FAILED"
        print(f"{verdict:<7}{job.name} ({seconds:.0f} s): {outcome.last_line}", flush=True)


def _end(process: subprocess.Popen[bytes]) -> int:
    """End it and the servers that it has started, and give its status."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.wait()
